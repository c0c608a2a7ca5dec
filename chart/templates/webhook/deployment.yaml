{{- if .Values.webhook.enabled }}
{{- $webhook := list . "webhook" }}
{{- with .Values.webhook }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpu-dra.metadata" $webhook | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{- include "gpu-dra.selector" $webhook | nindent 6 }}
  template:
    {{- include "gpu-dra.pod" (append $webhook .) | nindent 4 }}
      automountServiceAccountToken: false
      containers:
        - name: webhook
          image: {{ include "gpu-dra.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [gpu-dra, webhook]
          args:
            - --port={{ .containerPort }}
            - --tls-cert-file=/etc/webhook/tls.crt
            - --tls-private-key-file=/etc/webhook/tls.key
          ports:
            - {name: https, containerPort: {{ .containerPort }}}
          {{- $readyz := "httpGet: {path: /readyz, port: https, scheme: HTTPS}, timeoutSeconds: 5" }}
          startupProbe: { {{- $readyz }}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: { {{- $readyz }}, periodSeconds: 30}
          readinessProbe: { {{- $readyz }}, periodSeconds: 10}
          {{- /* The API server keeps calling until it hears that the pod is going. */}}
          lifecycle:
            preStop: {sleep: {seconds: 3}}
          resources: {{- toYaml .containers.webhook.resources | nindent 12 }}
          {{- $security := .containers.webhook.securityContext | default dict | deepCopy }}
          {{- /* The image's user is root. OpenShift picks another, and refuses one that we name. */}}
          {{- if not (or (include "gpu-dra.onOpenShift" $) (.podSecurityContext).runAsUser) }}
            {{- $security = merge $security (dict "runAsUser" 65532 "runAsGroup" 65532) }}
          {{- end }}
          securityContext: {{- toYaml $security | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tls, mountPath: /etc/webhook, readOnly: true}
      volumes:
        - name: tls
          secret:
            {{- if eq .tls.mode "secret" }}
            secretName: {{ required "webhook.tls.mode is secret, so set webhook.tls.secret.name" .tls.secret.name | quote }}
            {{- else }}
            secretName: {{ include "gpu-dra.name" $webhook }}
            {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpu-dra.metadata" $webhook | nindent 2 }}
spec:
  selector: {{- include "gpu-dra.selector" $webhook | nindent 4 }}
  ports:
    - {name: https, port: {{ .servicePort }}, targetPort: https}
{{- end }}
{{- end }}
