"""A state machine that holds the real daemon to its promises."""
