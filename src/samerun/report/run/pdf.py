"""An overview as a PDF. The text reaches typst as JSON data, so none of it is ever markup."""

import re
from typing import Any

import msgspec

from samerun.core.errors import SamerunError, require, warn
from samerun.report.run.overview import Overview
from samerun.report.templating import TEMPLATES

_TRIAL = b"#set document(date: datetime.today())\n#sys.inputs.text"


def render_pdf(overview: Overview) -> bytes:
    """Return the file's bytes, and warn of characters that no installed font has."""
    typst = require("typst", "pdf")
    data, fonts = msgspec.json.encode(overview).decode(), typst.Fonts()
    _warn_of_missing_glyphs(typst, fonts, data)
    source = (TEMPLATES / "run.typ").read_bytes()
    try:
        pdf = typst.compile(source, sys_inputs={"overview": data}, font_paths=fonts, root=TEMPLATES)
    except typst.TypstError as error:
        raise SamerunError(f"typst could not set the report: {error.message}") from error
    return bytes(pdf)


def _warn_of_missing_glyphs(typst: Any, fonts: Any, text: str) -> None:
    """typst draws a box without a word, except when it is asked for PDF/A."""
    rare = {"text": " ".join(sorted(c for c in set(text) if not c.isascii()))}
    try:
        typst.compile(_TRIAL, sys_inputs=rare, font_paths=fonts, pdf_standards="a-2b")
    except typst.TypstError as error:
        missing = list(dict.fromkeys(re.findall(r'the text `"(.+?)"`', error.diagnostic)))
        if missing:
            warn(
                f"no installed font has {len(missing):,} of the PDF's characters, such as "
                f"{' '.join(missing[:5])}. Install one that has them, such as Noto, or write HTML."
            )
