"""Notices files that change."""
