"""The losses that training minimizes: their labels, gradients, step limits and validation metrics."""
