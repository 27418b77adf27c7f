"""Makes text that came from a file or a library safe to print."""


def one_line(text: str) -> str:
    """Returns the text on one line, with terminal escapes and other unprintable characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))
