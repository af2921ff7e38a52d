"""Metrics of embeddings and rerankers."""
