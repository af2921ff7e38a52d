"""Text for a voice in Piper's or Kokoro's format."""
