"""What runs on each call: guards, dispatch by shape and CUDA graphs."""
