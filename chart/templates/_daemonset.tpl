{{/* One DaemonSet. Takes the root context, a component, and kubeletPlugin with `gpus` added. */}}
{{- define "gpu-dra.daemonSet" -}}
{{- $ := first . }}
{{- $plugin := last . }}
{{- $container := $plugin.containers.gpus }}
{{- $onDemand := include "gpu-dra.onDemand" (list $ $plugin) }}
{{- $dra := eq $.Values.api "dra" }}
{{- $folders := include "gpu-dra.kubeletFolders" $ | fromYaml -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpu-dra.metadata" (initial .) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpu-dra.selector" (initial .) | nindent 6 }}
  {{- with $plugin.updateStrategy }}
  updateStrategy: {{- eq .type "OnDelete" | ternary (pick . "type") . | toYaml | nindent 4 }}
  {{- end }}
  template:
    {{- include "gpu-dra.pod" . | nindent 4 }}
      serviceAccountName: {{ include "gpu-dra.serviceAccountName" $ | quote }}
      {{- if not $dra }}
      automountServiceAccountToken: false
      {{- end }}
      {{- if $onDemand }}
      hostPID: true
      {{- end }}
      {{- /* A call from the kubelet may take 45 s, and those in flight are finished. */}}
      terminationGracePeriodSeconds: 60
      containers:
        - name: gpus
          image: {{ include "gpu-dra.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [{{ $dra | ternary "gpu-kubelet-plugin" "nvidia-device-plugin" }}]
          {{- $variables := include "gpu-dra.variables" . | fromYaml }}
          env: {{- include "gpu-dra.env" (list $variables $container.env) | nindent 12 }}
          {{- if $plugin.metrics.enabled }}
          ports:
            - name: metrics
              containerPort: {{ splitList ":" $plugin.metrics.gpuHttpEndpoint | last }}
          {{- end }}
          {{- /* Not /readyz: a node with no driver would then stall the rollout. */}}
          {{- if gt (int $container.healthcheckPort) 0 }}
          {{- $grpc := dict "port" $container.healthcheckPort "service" "liveness" | toJson }}
          startupProbe: {grpc: {{ $grpc }}, timeoutSeconds: 10, periodSeconds: 1, failureThreshold: 600}
          livenessProbe: {grpc: {{ $grpc }}, timeoutSeconds: 10, periodSeconds: 30}
          readinessProbe: {grpc: {{ $grpc }}, timeoutSeconds: 10, periodSeconds: 10}
          {{- end }}
          resources: {{- toYaml $container.resources | nindent 12 }}
          securityContext: {{- toYaml $container.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- /* A mount of the driver root alone would stay on the old driver. */}}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- /* The kubelet refreshes a mounted folder, but never a single file. */}}
            - {name: config, mountPath: /etc/gpu-dra, readOnly: true}
            {{- range $name, $path := $folders }}
            - name: {{ $name }}
              mountPath: {{ quote $path }}
              {{- if and $dra (eq $name "plugins") }}
              mountPropagation: Bidirectional
              {{- end }}
            {{- end }}
            {{- if $onDemand }}
            - {name: sysfs, mountPath: /sys}
            {{- end }}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        - name: config
          configMap: {name: {{ include "gpu-dra.name" (initial .) }}}
        {{- range $name, $path := $folders }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: Directory}
        {{- end }}
        {{- if $onDemand }}
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
        {{- end }}
{{- end }}

{{/* The kubelet makes these. If one is missing, its path is wrong. */}}
{{- define "gpu-dra.kubeletFolders" -}}
{{- with .Values.kubeletPlugin }}
{{- $root := clean .kubeletPluginsDirectoryPath | dir }}
registrar: {{ quote .kubeletRegistrarDirectoryPath }}
plugins: {{ quote .kubeletPluginsDirectoryPath }}
device-plugins: {{ quote .kubeletDevicePluginsDirectoryPath }}
pod-resources: {{ .kubeletPodResourcesDirectoryPath | default (print $root "/pod-resources") | quote }}
{{- end }}
{{- end }}

{{- define "gpu-dra.variables" -}}
{{- $ := first . }}
{{- $plugin := last . }}
{{- $folders := include "gpu-dra.kubeletFolders" $ | fromYaml }}
{{- $gates := list }}
{{- range $gate, $on := $.Values.featureGates }}
  {{- $gates = append $gates (printf "%s=%t" $gate $on) }}
{{- end }}
{{- $secrets := list }}
{{- range $.Values.imagePullSecrets }}
  {{- $secrets = append $secrets .name }}
{{- end -}}
NODE_NAME: {fieldRef: {fieldPath: spec.nodeName}}
NAMESPACE: {fieldRef: {fieldPath: metadata.namespace}}
SERVICE_ACCOUNT_NAME: {fieldRef: {fieldPath: spec.serviceAccountName}}
IMAGE_NAME: {{ include "gpu-dra.image" $ | quote }}
IMAGE_PULL_POLICY: {{ $.Values.image.pullPolicy }}
IMAGE_PULL_SECRETS: {{ join "," $secrets | quote }}
HOST_ROOT: /host
CDI_ROOT: /var/run/cdi
KUBELET_REGISTRAR_DIRECTORY_PATH: {{ $plugin.kubeletRegistrarDirectoryPath | quote }}
KUBELET_PLUGINS_DIRECTORY_PATH: {{ $plugin.kubeletPluginsDirectoryPath | quote }}
KUBELET_SOCKET: {{ print (get $folders "device-plugins") "/kubelet.sock" | quote }}
POD_RESOURCES_SOCKET: {{ print (get $folders "pod-resources") "/kubelet.sock" | quote }}
NODE_CONFIG: /etc/gpu-dra/node-config.yaml
CONFIG_FILE: /etc/gpu-dra/device-plugin.yaml
NVIDIA_DRIVER_ROOT: {{ $.Values.nvidiaDriverRoot | quote }}
NVIDIA_CDI_HOOK_PATH: {{ $.Values.nvidiaCDIHookPath | quote }}
PASSTHROUGH: {{ $.Values.passthrough }}
CONSUMABLE_SHARES: {{ $.Values.consumableShares | quote }}
FEATURE_GATES: {{ join "," $gates | quote }}
V: {{ $.Values.logVerbosity | quote }}
{{- if gt (int $plugin.containers.gpus.healthcheckPort) 0 }}
HEALTHCHECK_PORT: {{ $plugin.containers.gpus.healthcheckPort | quote }}
{{- end }}
{{- if $plugin.metrics.enabled }}
HTTP_ENDPOINT: {{ $plugin.metrics.gpuHttpEndpoint | quote }}
METRICS_PATH: {{ $plugin.metrics.metricsPath | quote }}
{{- end }}
{{- end }}
