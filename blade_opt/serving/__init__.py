"""Model repositories for Triton Inference Server, and the code that runs inside it."""
