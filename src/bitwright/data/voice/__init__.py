"""Text for a voice in Piper's format."""
