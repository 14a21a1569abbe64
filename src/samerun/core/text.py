"""Users' text and numbers, made fit to print."""

import math


def plain(text: str, width: int = 200) -> str:
    """Make users' text fit for a terminal: no control characters, and no longer than `width`."""
    if len(text) > width:
        text = f"{text[: width // 2 - 2]}...{text[-(width // 2 - 1) :]}"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def short(number: float) -> str:
    """Give an error or a limit to two digits, as in 8.1e-4."""
    if not math.isfinite(number) or not number:
        return "0" if number == 0 else str(number)
    if 0.01 <= abs(number) < 100:
        return f"{number:.2g}" if abs(number) < 10 else f"{number:.0f}"
    mantissa, exponent = f"{number:.1e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}"


def count(number: int, noun: str, plural: str = "") -> str:
    """Give "1 step" or "1,200 steps"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
