"""What sentence-transformers does before and after a model."""
