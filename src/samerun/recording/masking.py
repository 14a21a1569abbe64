"""Keeping secrets out of the text that an entry holds."""

from __future__ import annotations

from typing import Any

import xxhash

from samerun.setup import secrets


def masked(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Mask secrets in an entry's fields, keeping enough of a hash that two texts still differ."""
    if "gap" in fields:
        return {"gap": secrets.mask_text(fields["gap"])}
    kind, text = fields.get("constant", ("", ""))
    if kind == "str":
        safe = secrets.MASK if secrets.is_secret(name, text) else secrets.mask_text(text)
        if safe != text:
            return {"constant": ("str", f"{safe} #{xxhash.xxh32_hexdigest(text.encode())}")}
    return fields
