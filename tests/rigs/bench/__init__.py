"""A black-box benchmark for DRA kubelet plugins."""
