{{/* Templates that take a list take the root context, then a component such as "webhook". */}}

{{- define "gpu-dra.appName" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/*
An object's name. It is valid even for a Service, which allows fewer names than a release does.
Whatever has to be cut or changed for that is replaced by a hash, so that names stay distinct.
*/}}
{{- define "gpu-dra.name" -}}
{{- $ := first . }}
{{- $app := include "gpu-dra.appName" $ }}
{{- $prefix := eq $.Release.Name $app | ternary $app (printf "%s-%s" $.Release.Name $app) }}
{{- $prefix = $.Values.fullnameOverride | default $prefix }}
{{- $room := sub 62 (len (last .)) | int }}
{{- if or (gt (len $prefix) $room) (not (regexMatch "^[a-z][a-z0-9-]*$" $prefix)) }}
  {{- $valid := regexReplaceAll "^([0-9])" (replace "." "-" $prefix) "r${1}" }}
  {{- $prefix = printf "%s-%s" (trunc (sub $room 9 | int) $valid) (sha256sum $prefix | trunc 8) }}
{{- end }}
{{- $prefix }}-{{ last . }}
{{- end }}

{{/* For an object outside the release's namespace, since two namespaces may use one release name. */}}
{{- define "gpu-dra.clusterName" -}}
{{ include "gpu-dra.name" . }}.{{ (first .).Release.Namespace }}
{{- end }}

{{/* A selector cannot be changed, so nothing here may depend on a version. */}}
{{- define "gpu-dra.selector" -}}
app.kubernetes.io/name: {{ include "gpu-dra.appName" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpu-dra.labels" -}}
{{- $ := first . -}}
{{ include "gpu-dra.selector" . }}
app.kubernetes.io/part-of: gpu-dra
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{- define "gpu-dra.metadata" -}}
name: {{ include "gpu-dra.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "gpu-dra.labels" . | nindent 2 }}
{{- end }}

{{- define "gpu-dra.clusterMetadata" -}}
name: {{ include "gpu-dra.clusterName" . }}
labels: {{- include "gpu-dra.labels" . | nindent 2 }}
{{- end }}

{{- define "gpu-dra.serviceAccountName" -}}
{{- with .Values.serviceAccount }}
{{- if .create }}
{{- .name | default (include "gpu-dra.name" (list $ "kubelet-plugin")) }}
{{- else }}
{{- required "serviceAccount.create is false, so set serviceAccount.name" .name }}
{{- end }}
{{- end }}
{{- end }}
