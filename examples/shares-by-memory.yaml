# Two pods that each book 30 GiB of a GPU. The scheduler counts that; the GPU does not enforce it.
# Needs the role `shares: memory`, and the cluster's gate DRAConsumableCapacity.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: shares-by-memory
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: device.allowMultipleAllocations
            capacity:
              requests:
                memory: 30Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: shares-by-memory-1
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: shares-by-memory
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: gpu
---
apiVersion: v1
kind: Pod
metadata:
  name: shares-by-memory-2
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: shares-by-memory
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: gpu
