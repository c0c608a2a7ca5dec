"""gRPC for both of the kubelet's APIs: socket servers, pod resources and the liveness probe."""
