"""The records on disk: their format, and the folders that hold them."""
