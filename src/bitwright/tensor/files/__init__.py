"""Quantized tensors on disk: safetensors, GGUF and .npz, and packing a checkpoint."""
