"""Container Device Interface specs, and the edits that give a container an NVIDIA driver."""
