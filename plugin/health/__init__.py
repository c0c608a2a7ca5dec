"""Finds faulty GPUs, and notices when they have recovered."""
