"""The files of a model: LightGBM's text format, ONNX, and the checkpoint of a run in progress."""
