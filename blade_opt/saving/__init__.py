"""Saved files and the engine cache. docs/saved-files.md describes the format."""
