"""The float graph of a chat model, as onnxruntime-genai runs it."""
