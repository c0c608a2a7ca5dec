{{- $plugin := list . "kubelet-plugin" }}
{{- $name := include "gpu-dra.clusterName" $plugin }}
{{- $account := include "gpu-dra.serviceAccountName" . }}
{{- $subjects := dict "kind" "ServiceAccount" "name" $account "namespace" .Release.Namespace | list | toJson }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpu-dra.labels" $plugin | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if eq .Values.api "dra" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpu-dra.clusterMetadata" $plugin | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "gpu-dra.clusterMetadata" $plugin | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ $subjects }}
---
# A Node has no namespace, so its Events go in `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpu-dra.clusterMetadata" $plugin | nindent 2 }}
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpu-dra.clusterMetadata" $plugin | nindent 2 }}
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ $subjects }}
{{- if dig "MPSSupport" true (.Values.featureGates | default dict) }}
{{- $mps := list . "mps" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpu-dra.metadata" $mps | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [get, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpu-dra.metadata" $mps | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "gpu-dra.name" $mps }}}
subjects: {{ $subjects }}
{{- end }}
{{- end }}
{{- if include "gpu-dra.onOpenShift" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpu-dra.metadata" (list . "privileged") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:privileged"}
subjects: {{ $subjects }}
{{- end }}
