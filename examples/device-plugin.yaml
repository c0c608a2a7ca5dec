# A GPU without DRA. Needs `api: device-plugin`, as the chart's value or as a GPU's role.
apiVersion: v1
kind: Pod
metadata:
  name: device-plugin
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        limits:
          nvidia.com/gpu: 1
