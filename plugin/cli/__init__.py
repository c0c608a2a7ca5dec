"""Commands, flags and output."""
