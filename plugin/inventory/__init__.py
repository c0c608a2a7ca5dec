"""One thread scans the node, and turns what it finds into an immutable snapshot of the GPUs."""
