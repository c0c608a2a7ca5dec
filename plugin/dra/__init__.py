"""Dynamic resource allocation for any driver: registration, the gRPC service and the slices.

Nothing here knows of GPUs. A driver implements `driver.Driver`, and `plugin.DraPlugin` serves it.
"""
