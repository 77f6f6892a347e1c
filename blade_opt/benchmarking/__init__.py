"""Timing blade_opt beside its peers, for `blade-opt bench` and the project's own benchmark."""
