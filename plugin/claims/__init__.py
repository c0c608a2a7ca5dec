"""Prepares and unprepares claims: plan, record, apply, undo."""
