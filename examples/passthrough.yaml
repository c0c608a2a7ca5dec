# A GPU that is bound to vfio-pci, as a virtual machine's pod gets it.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: passthrough
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vfio.gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: passthrough
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: passthrough
  containers:
    - name: main
      image: ubuntu:24.04
      command: [ls, /dev/vfio]
      resources:
        claims:
          - name: gpu
