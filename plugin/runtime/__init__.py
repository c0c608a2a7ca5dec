"""What every layer needs of the process: deadlines, threads, logs and status."""
