"""From files and iterables to batches."""
