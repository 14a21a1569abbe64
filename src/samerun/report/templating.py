"""The templates, which escape whatever they are given."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from samerun.core.text import plain

TEMPLATES = Path(__file__).parent / "templates"


def render(name: str, **values: Any) -> str:
    """Fill in a template."""
    return _environment().get_template(name).render(values)


def script_json(value: Any) -> bytes:
    """Encode data for a `<script>` element, which no text in it can then close."""
    return msgspec.json.encode(value).replace(b"<", b"\\u003c")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals["asset"] = lambda name: Markup((TEMPLATES / name).read_text("utf-8"))
    environment.filters["plain"] = plain
    environment.filters["script_json"] = lambda value: Markup(script_json(value).decode())
    return environment
