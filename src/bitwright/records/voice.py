"""What a voice gains while it is measured: a way to read its durations, and to give it another model's."""

DURATIONS = "durations (unrounded)"
"""The output with each phoneme's length in frames, before it is rounded."""
GIVEN_DURATIONS = "durations (given)"
"""The input that takes their place: float32 [samples, values]. One NaN leaves the model its own."""
MOST_PHONEME_IDS = 512
"""The longest sentence that is checked, unless the user says otherwise. It is about 15 seconds of speech."""
