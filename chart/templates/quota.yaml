{{- if .Values.resourceQuota.create }}
# Not a limit: GKE admits a pod of these classes only where a quota covers it.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "gpu-dra.metadata" (list . "critical-pods") | nindent 2 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
{{- end }}
