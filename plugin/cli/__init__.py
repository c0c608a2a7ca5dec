"""The command line: each command's entry point, its flags and its output."""
