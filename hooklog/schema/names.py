"""Names come from users, and must stay text wherever they are shown."""

import re


def printable(text: str) -> str:
    """A name must not break a table or send commands to the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def as_plain_markdown(text: str) -> str:
    """A name must not turn into a link, an image or markup."""
    return re.sub(r"[^\w .,:;%/=-]|_", lambda match: f"&#{ord(match[0])};", text)
