"""Reads arbitrary tables as described by a TOML mapping. docs/mappings.md specifies the format."""
