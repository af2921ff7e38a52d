"""What a voice gains while it is measured: a way to read its prosody, and to give it another model's."""

DURATIONS = "durations (unrounded)"
"""The output with each phoneme's length in frames, before it is rounded."""
PITCH = "pitch (of each frame)"
"""The output with what drives its oscillator, if it has one."""
PROSODY = (DURATIONS, PITCH)
GIVEN_PROSODY = "prosody (given)"
"""The input that takes their place: float32 [samples, values], with the durations first and the pitch last.

One NaN leaves the model its own.
"""
MOST_PHONEME_IDS = 512
"""The longest sentence that is checked, unless the user says otherwise. It is about 15 seconds of speech."""
