apiVersion: v2
name: gpu-dra
description: Hands NVIDIA GPUs to Kubernetes pods and virtual machines
version: 0.1.0
appVersion: 0.1.0
