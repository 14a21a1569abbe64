"""Python literals that Kubernetes and Kubeflow pass on unchanged."""

import math
import re

_REWRITTEN = re.compile(r"\$(?=[$(])|\{(?=\{)")


def _guarded(quoted: str) -> str:
    """Kubernetes rewrites `$$` and `$(X)` in a command, and Kubeflow rewrites double braces."""
    return _REWRITTEN.sub(lambda match: f"\\x{ord(match[0]):02x}", quoted)


def literal(value: bool | int | float | complex | str | bytes | None) -> str:
    """Return an expression for a plain value."""
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, int) and value.bit_length() > 256:
        return hex(value)
    return _guarded(repr(value))


def block(text: str) -> str:
    """Return a literal of many lines, which reads as `text` does."""
    escaped = text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'")
    escaped = re.sub(
        r"[^\n -~]", lambda m: m[0] if m[0].isprintable() else ascii(m[0])[1:-1], escaped
    )
    # A space at the end of a line would stop YAML from showing the program as a block.
    escaped = re.sub(r"(?m) $", r"\\x20", escaped)
    return f"'''\\\n{_guarded(escaped)}\\\n'''"
