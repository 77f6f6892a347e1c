"""The steps of `optimize`, which join capture, passes, backends and runtime."""
