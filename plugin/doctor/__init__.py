"""The checks of `gpu-dra doctor`. Each only reads, and each finding says what to do."""
