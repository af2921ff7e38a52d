"""Keeps users' text as text."""


def printable(text: str, keep_lines: bool = False) -> str:
    """Spell out control characters, so that a name cannot move the cursor or recolour a terminal.

    Args:
        text: Anything, such as a name from a user's file.
        keep_lines: Whether line breaks stay as they are.
    """
    parts = []
    for character in text:
        if character.isprintable() or (keep_lines and character == "\n"):
            parts.append(character)
        else:
            parts.append(character.encode("unicode_escape").decode())
    return "".join(parts)
