"""Turns facts about the host, and each GPU's role, into one snapshot of what is on offer."""
