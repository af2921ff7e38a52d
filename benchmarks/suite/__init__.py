"""The benchmarks' data, reference models and scores. Nothing here imports bitwright, which it measures."""
