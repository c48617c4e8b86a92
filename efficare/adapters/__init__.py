"""Adapters that convert each input format to the canonical stays and events."""
