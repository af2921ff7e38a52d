"""Keeps users' text as text."""


def printable(text: str, keep_lines: bool = False) -> str:
    """Spell out control characters, so that a name cannot move the cursor or recolour a terminal."""
    return "".join(
        char
        if char.isprintable() or (keep_lines and char == "\n")
        else char.encode("unicode_escape").decode()
        for char in text
    )
