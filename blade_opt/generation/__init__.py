"""Text generation for T5 and BART, on the same capture, backends and runtime as `optimize`."""
