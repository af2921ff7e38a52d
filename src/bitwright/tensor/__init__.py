"""Number formats, quantization parameters, the quantized tensor and its kernels."""
