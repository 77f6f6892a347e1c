"""Conversion of clusters to ONNX."""
