"""Triton kernels for a decoder step. Imported on use, since Triton comes only with a GPU.

Each moves so little data that its time is the wait for memory. So it fetches what was written
before the step began (weights, the cache, the position) ahead of `wait_for_inputs`.
"""
