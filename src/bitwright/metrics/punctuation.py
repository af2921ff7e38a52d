"""What the metrics that compare words leave out of a text."""

import unicodedata


def without_punctuation(text: str) -> str:
    """Put a space in place of each punctuation mark and each symbol."""
    return "".join(" " if unicodedata.category(character)[0] in "PS" else character for character in text)
