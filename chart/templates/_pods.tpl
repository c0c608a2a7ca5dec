{{- define "gpu-dra.image" -}}
{{- $repository := required "set image.repository to where you pushed the image; docs/install.md says how to build it" .Values.image.repository }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- $repository }}{{ hasPrefix "sha256:" $tag | ternary "@" ":" }}{{ $tag }}
{{- end }}

{{/* Empty unless the cluster is OpenShift. */}}
{{- define "gpu-dra.onOpenShift" -}}
{{ if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{/* How every pod template starts. Takes the root context, a component, and that one's values. */}}
{{- define "gpu-dra.pod" -}}
{{- $ := first . }}
{{- $values := last . -}}
metadata:
  {{- $labels := include "gpu-dra.labels" (initial .) | fromYaml }}
  labels: {{- merge $labels ($values.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- $fields := pick $values "affinity" "nodeSelector" "priorityClassName" "tolerations" }}
  {{- $_ := set $fields "securityContext" $values.podSecurityContext }}
  {{- $_ = set $fields "imagePullSecrets" $.Values.imagePullSecrets }}
  {{- range $field, $value := $fields }}
  {{- if $value }}
  {{ $field }}: {{- toYaml $value | nindent 4 }}
  {{- end }}
  {{- end }}
  enableServiceLinks: false
{{- end }}

{{/*
A container's env, from a map of ours and a list of the user's. Theirs replace ours, because
server-side apply refuses a name that comes twice. An empty value is left out.
*/}}
{{- define "gpu-dra.env" -}}
{{- $ours := first . }}
{{- $theirs := last . | default list }}
{{- range $theirs }}
  {{- $ours = omit $ours .name }}
{{- end }}
{{- $env := list }}
{{- range $name, $value := $ours }}
  {{- if kindIs "map" $value }}
    {{- $env = append $env (dict "name" $name "valueFrom" $value) }}
  {{- else if $value }}
    {{- $env = append $env (dict "name" $name "value" (toString $value)) }}
  {{- end }}
{{- end }}
{{- concat $env $theirs | toYaml }}
{{- end }}
