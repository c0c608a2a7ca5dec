{{- if .Values.webhook.enabled }}
{{- $webhook := list . "webhook" }}
{{- $name := include "gpu-dra.name" $webhook }}
{{- $tls := .Values.webhook.tls }}
{{- $caBundle := eq $tls.mode "secret" | ternary $tls.secret.caBundle "" }}

{{- if eq $tls.mode "helm" }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if not (get $data "ca.crt") }}
  {{- $ca := genCA "gpu-dra" 3650 }}
  {{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
  {{- $pair := genSignedCert $name nil (list $host) 3650 $ca }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
{{- $caBundle = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
metadata: {{- include "gpu-dra.metadata" $webhook | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- include "gpu-dra.clusterMetadata" $webhook | nindent 2 }}
  {{- if eq $tls.mode "cert-manager" }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
webhooks:
  - name: parameters.gpu.nvidia.com
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ .Values.webhook.failurePolicy }}
    clientConfig:
      {{- with $caBundle }}
      caBundle: {{ quote . }}
      {{- end }}
      service:
        namespace: {{ .Release.Namespace | quote }}
        name: {{ $name }}
        port: {{ .Values.webhook.servicePort }}
        path: /validate-resource-claim-parameters
    rules:
      # Their spec cannot change, and an update that removes a finalizer must never be held up.
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1, v1beta2, v1beta1]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1, v1beta2, v1beta1]
        resources: [deviceclasses]
        operations: [CREATE, UPDATE]
    matchConditions:
      # So that a webhook that is down blocks nothing else.
      - name: has-our-configuration
        expression: >-
          [object.?spec.?config, object.?spec.?devices.?config, object.?spec.?spec.?devices.?config]
          .exists(config, config.orValue([]).exists(c, c.?opaque.?driver.orValue('') == 'gpu.nvidia.com'))
      # Helm creates these before the webhook's pod has started.
      - name: not-a-class-of-the-chart
        expression: >-
          request.kind.kind != 'DeviceClass' ||
          object.metadata.?labels[?'app.kubernetes.io/part-of'].orValue('') != 'gpu-dra'
{{- end }}
