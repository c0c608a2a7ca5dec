"""Hands NVIDIA GPUs to Kubernetes pods and virtual machines."""
