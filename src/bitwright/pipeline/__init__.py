"""The jobs that bitwright does, each a short list of stages."""
