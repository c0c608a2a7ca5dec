"""Prepares GPU claims: plan, record the intent, change the hardware, write the spec, and undo."""
