# A GPU chosen by its properties: compute capability 8.0 or later, and 32 GiB or more.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: selected-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: >-
                    device.attributes['gpu.nvidia.com'].cudaComputeCapability.compareTo(semver('8.0.0')) >= 0
              - cel:
                  expression: >-
                    device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('32Gi')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: selected-gpu
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: selected-gpu
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        claims:
          - name: gpu
