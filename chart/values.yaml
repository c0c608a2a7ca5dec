# docs/install.md describes every value.

image:
  repository: ""  # Required: where you pushed the image.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
serviceAccount:
  create: true
  name: ""
  annotations: {}

api: dra
nvidiaDriverRoot: auto
nvidiaCDIHookPath: ""
passthrough: prebound
consumableShares: ""
featureGates: {}
logVerbosity: 4

nodeConfig:
  gpus: []
nodeGroups: []

migStrategy: none
failOnInitError: false
deviceListStrategy: cdi-cri
deviceIDStrategy: uuid
compatWithCPUManager: false
gdrcopyEnabled: false
gdsEnabled: false
mofedEnabled: false
devicePluginConfig: {}

resourceApiVersion: ""
deviceClasses:
  create: true
resourceQuota:
  create: true

kubeletPlugin:
  kubeletRegistrarDirectoryPath: /var/lib/kubelet/plugins_registry
  kubeletPluginsDirectoryPath: /var/lib/kubelet/plugins
  kubeletPodResourcesDirectoryPath: ""
  kubeletDevicePluginsDirectoryPath: /var/lib/kubelet/device-plugins
  metrics:
    enabled: true
    gpuHttpEndpoint: ":8080"
    metricsPath: /metrics
  priorityClassName: system-node-critical
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 25%
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: cloud.google.com/gke-accelerator, operator: Exists}
  containers:
    gpus:
      healthcheckPort: 51516
      env: []
      resources:
        requests: {cpu: 10m, memory: 128Mi}
      securityContext:
        privileged: true

webhook:
  enabled: false
  replicas: 1
  failurePolicy: Fail
  servicePort: 443
  containerPort: 8443
  tls:
    mode: helm
    certManager:
      issuerType: selfsigned
      issuerName: ""
      dnsNames: []
    secret:
      name: ""
      caBundle: ""
  priorityClassName: system-cluster-critical
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  containers:
    webhook:
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
