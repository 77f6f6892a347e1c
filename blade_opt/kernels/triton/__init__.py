"""Triton kernels. Sizes that vary are never specialized on, so no call compiles a new one."""
