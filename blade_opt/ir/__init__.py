"""The one intermediate form: straight-line FX graphs of ATen ops, with symbolic sizes."""
