"""Quantized tensors on disk: safetensors, GGUF and .npz."""
