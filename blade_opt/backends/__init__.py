"""The backends, behind the interface in `base`."""
