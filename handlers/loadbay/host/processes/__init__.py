"""Starts processes from a fork server, calls functions in them, and leaves none behind."""
