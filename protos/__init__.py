"""The kubelet's wire formats. `make protos` makes the `_pb2` files from the `.proto` files."""
