"""Shared utilities: errors, console output, paths and atomic writes."""
