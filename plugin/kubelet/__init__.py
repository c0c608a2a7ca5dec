"""The gRPC services that the kubelet calls. Protobuf stops here."""
