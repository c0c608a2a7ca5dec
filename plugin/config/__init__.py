"""Settings, and the files that users write."""
