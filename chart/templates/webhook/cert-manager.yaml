{{- if and .Values.webhook.enabled (eq .Values.webhook.tls.mode "cert-manager") }}
{{- $webhook := list . "webhook" }}
{{- $name := include "gpu-dra.name" $webhook }}
{{- with .Values.webhook.tls.certManager }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "gpu-dra.metadata" $webhook | nindent 2 }}
spec:
  secretName: {{ $name }}
  dnsNames: {{ printf "%s.%s.svc" $name $.Release.Namespace | prepend (.dnsNames | default list) | toJson }}
  issuerRef:
    kind: {{ eq .issuerType "clusterissuer" | ternary "ClusterIssuer" "Issuer" }}
  {{- if ne .issuerType "selfsigned" }}
    name: {{ required "set webhook.tls.certManager.issuerName" .issuerName | quote }}
  {{- else }}
    name: {{ $name }}
  {{- /* It is its own CA, so the API server and the pod disagree for a moment at each renewal. */}}
  duration: 87600h
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "gpu-dra.metadata" $webhook | nindent 2 }}
spec:
  selfSigned: {}
  {{- end }}
{{- end }}
{{- end }}
