"""Writes text with a decoder, as transformers' `generate` does."""
