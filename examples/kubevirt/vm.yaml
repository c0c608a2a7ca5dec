# A KubeVirt VM with a passed-through GPU. Needs KubeVirt 1.8 or later with the GPUsWithDRA gate.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: vm-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu  # KubeVirt wants one request for each GPU.
          exactly:
            deviceClassName: vfio.gpu.nvidia.com  # Or vfio-on-demand.gpu.nvidia.com.
---
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: gpu-vm
spec:
  runStrategy: Always
  template:
    spec:
      resourceClaims:
        - name: card
          resourceClaimTemplateName: vm-gpu
      domain:
        memory:
          guest: 8Gi
        devices:
          gpus:
            - name: first
              claimName: card
              requestName: gpu
      volumes:
        - name: root
          containerDisk:
            image: registry.example.com/your-vm-disk
