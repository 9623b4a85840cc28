"""Making text from other programs and hosts safe to print."""


def printable(text: str) -> str:
    """Return a text as one line, with nothing that controls a terminal or changes the reading direction."""
    if text.isprintable():
        return text
    return "".join(_printable_character(character) for character in text)


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else "?"
