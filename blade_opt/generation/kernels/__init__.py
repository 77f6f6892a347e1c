"""Triton kernels for a decoder step. Imported on use, since Triton comes only with a GPU."""
