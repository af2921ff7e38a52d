"""Exports a PyTorch model to ONNX, and checks the export against it."""
