"""Watching ONNX Runtime sessions."""
