"""ONNX models: load, prepare, find layers, run, save."""
