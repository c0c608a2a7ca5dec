{{/* Empty unless a GPU may be switched. Takes the root context, then any maps that have `gpus`. */}}
{{- define "gpu-dra.onDemand" -}}
{{- if eq (first .).Values.passthrough "on-demand" }}true{{ end }}
{{- range rest . }}
  {{- range .gpus }}
    {{- if eq (.passthrough | default "") "on-demand" }}true{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Values go in the file, since as variables even our defaults would beat the user's own keys. */}}
{{- define "gpu-dra.devicePluginConfig" -}}
{{- with .Values }}
{{- $flags := pick . "migStrategy" "gdrcopyEnabled" "gdsEnabled" "mofedEnabled" }}
{{- if eq .api "device-plugin" }}
  {{- $_ := set $flags "failOnInitError" .failOnInitError }}
{{- end }}
{{- $_ := set $flags "plugin" (dict
  "deviceListStrategy" (splitList "," .deviceListStrategy | compact)
  "deviceIDStrategy" .deviceIDStrategy
  "passDeviceSpecs" .compatWithCPUManager
) }}
{{- mergeOverwrite (dict "version" "v1" "flags" $flags) (deepCopy (.devicePluginConfig | default dict)) | toYaml }}
{{- end }}
{{- end }}

{{/*
Takes an affinity, a selector and a list of selectors. Narrows the affinity to the nodes that match
the one and none of the others. Terms are alternatives, and any one label can rule a selector out,
so each term is repeated for each label.
*/}}
{{- define "gpu-dra.groupAffinity" -}}
{{- $affinity := index . 0 | default dict }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
{{- $conditions := list }}
{{- range $key, $value := index . 1 }}
  {{- $conditions = append $conditions (dict "operator" "In" "labels" (dict $key $value)) }}
{{- end }}
{{- range index . 2 }}
  {{- $conditions = append $conditions (dict "operator" "NotIn" "labels" .) }}
{{- end }}
{{- range $condition := $conditions }}
  {{- $narrowed := list }}
  {{- range $term := $terms }}
    {{- range $key, $value := $condition.labels }}
      {{- $expression := dict "key" $key "operator" $condition.operator "values" (list $value) }}
      {{- $expressions := append ($term.matchExpressions | default list) $expression }}
      {{- $narrowed = append $narrowed (set (deepCopy $term) "matchExpressions" $expressions) }}
    {{- end }}
  {{- end }}
  {{- $terms = $narrowed }}
  {{- if gt (len $terms) 500 }}
    {{- fail "the selectors in nodeGroups need over 500 affinity terms; select each group by one label" }}
  {{- end }}
{{- end }}
{{- $nodes := set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $nodes | toJson }}
{{- end }}
