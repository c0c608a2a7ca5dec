# A GPU on the nvidia driver, switched to vfio-pci for this pod. Needs --passthrough=on-demand.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: on-demand
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vfio-on-demand.gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: on-demand
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: on-demand
  containers:
    - name: main
      image: ubuntu:24.04
      command: [ls, /dev/vfio]
      resources:
        claims:
          - name: gpu
