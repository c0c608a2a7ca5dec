# The plugin as the GPU Operator runs it for a GPUCluster: its command, variables, mounts and rights.
# The test fills in the namespace and image, and writes what the operator's validator would.
apiVersion: v1
kind: ServiceAccount
metadata: {name: operand}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: operand}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: operand}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: operand}
subjects:
  - {kind: ServiceAccount, name: operand, namespace: $namespace}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: operand}
spec:
  selector:
    matchLabels: {app: operand}
  template:
    metadata:
      labels: {app: operand}
    spec:
      serviceAccountName: operand
      containers:
        - name: gpus
          image: $image
          securityContext: {privileged: true}
          command:
            - bash
            - -c
            - set -a; . /run/nvidia/validations/driver-ready; exec gpu-kubelet-plugin -v 4
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NAMESPACE, value: $namespace}
            - {name: IMAGE_NAME, value: "$image"}
            - {name: HOST_ROOT, value: /host}
            - {name: CDI_ROOT, value: /var/run/cdi}
            - {name: KUBELET_PLUGINS_DIRECTORY_PATH, value: /var/lib/kubelet/plugins}
            - {name: KUBELET_REGISTRAR_DIRECTORY_PATH, value: /var/lib/kubelet/plugins_registry}
            - {name: HEALTHCHECK_PORT, value: "51516"}
            - {name: HTTP_ENDPOINT, value: ":8080"}
            - {name: METRICS_PATH, value: /metrics}
            - {name: FEATURE_GATES, value: "ComputeDomainCliques=true,"}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          startupProbe:
            grpc: {port: 51516, service: liveness}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 600
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: driver, mountPath: /driver-root, mountPropagation: HostToContainer}
            - {name: validations, mountPath: /run/nvidia/validations, readOnly: true}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: plugins, mountPath: /var/lib/kubelet/plugins, mountPropagation: Bidirectional}
            - {name: registrar, mountPath: /var/lib/kubelet/plugins_registry}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: driver, hostPath: {path: /run/nvidia/driver}}
        - {name: validations, hostPath: {path: /run/nvidia/validations}}
        - {name: cdi, hostPath: {path: /var/run/cdi}}
        - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins}}
        - {name: registrar, hostPath: {path: /var/lib/kubelet/plugins_registry}}
