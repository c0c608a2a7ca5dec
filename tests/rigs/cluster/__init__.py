"""A disposable single-node Kubernetes cluster for tests. See README.md."""
