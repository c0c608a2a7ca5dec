{{- if eq .Values.api "device-plugin" }}
  {{- if .Values.webhook.enabled }}
    {{- fail "webhook.enabled checks DRA claims; turn it off, or set api=dra" }}
  {{- end }}
  {{- if include "gpu-dra.onDemand" (concat (list . .Values.nodeConfig) .Values.nodeGroups) }}
    {{- fail "passthrough: on-demand needs DRA; remove it, or set api=dra" }}
  {{- end }}
{{- end }}

{{- /* A node belongs to the first group that selects it. The last one has no name, and takes the rest. */}}
{{- $earlier := list }}
{{- $names := dict }}
{{- range append .Values.nodeGroups .Values.nodeConfig }}
{{- $component := list "kubelet-plugin" .name | compact | join "-" }}
{{- if hasKey $names $component }}
  {{- fail (printf "nodeGroups has the name %s twice; rename one" .name) }}
{{- end }}
{{- $_ := set $names $component true }}
{{- $plugin := deepCopy $.Values.kubeletPlugin }}
{{- $_ = set $plugin "gpus" (.gpus | default list) }}
{{- if $.Values.nodeGroups }}
  {{- $affinity := include "gpu-dra.groupAffinity" (list $plugin.affinity .nodeSelector $earlier) }}
  {{- $_ = set $plugin "affinity" (fromJson $affinity) }}
  {{- $earlier = append $earlier .nodeSelector }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpu-dra.metadata" (list $ $component) | nindent 2 }}
data:
  node-config.yaml: | {{- pick $plugin "gpus" | toYaml | nindent 4 }}
  device-plugin.yaml: | {{- include "gpu-dra.devicePluginConfig" $ | nindent 4 }}
---
{{ include "gpu-dra.daemonSet" (list $ $component $plugin) }}
{{- end }}
