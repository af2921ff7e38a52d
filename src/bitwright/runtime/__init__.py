"""ONNX Runtime: sessions, timing, memory, and what each release loads and fuses."""
