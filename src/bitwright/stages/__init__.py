"""The main job's stages. Each is a function from frozen values to a frozen value, and imports no other."""
