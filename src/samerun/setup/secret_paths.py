"""Finding the names that lead to each value in source code and in configuration files.

The text may be one line, a diff or another language, so it is scanned and not parsed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""[rRbBfFuU]{0,2}(?:(?P<long>"{3}|'{3})(?P<block>(?s:.){0,20000}?)(?P=long)"""
    r"""|(?<!\\)(?P<quote>["'])(?P<text>(?:\\.|(?!(?P=quote))[^\\\n]){0,5000}+)(?P=quote))"""
    r"|(?P<name>[A-Za-z_][\w.]*)|(?P<mark>[=!<>]=|[][(){},:=;]|\n(?:@@)?)"
)
_LINE = re.compile(
    r"(?m)^(?P<indent>[-+ \t]{0,80})(?:\[(?P<section>[\w.-]{1,80})\][ \t\r]*$"
    r"""|(?:(?P<name>[A-Za-z_][\w.-]{0,80})(?::(?=\s|$)| ?= ?)[ \t]{0,9})?(?P<value>.*?)\r?$)"""
)
_LOOKS_UP = re.compile(r"(?:^|\.)(?:get|getenv|pop|setdefault|add_argument|option)$")
"""Calls whose first argument names the value that a later one gives."""
_SIGNS_IN = re.compile(r"(?i)(?:login|authenticate|sign_?in)$")
_MOST_BRACKETS = 32

Found = tuple[str, int, int]
"""A value's names, joined by dots, and where it starts and ends."""


@dataclass
class _Bracket:
    """`outer` leads to the bracket, `key` on to its current item."""

    outer: str = ""
    key: str = ""
    looks_up: bool = False
    indexed: str = ""
    """For a subscript, the names of what it indexes."""


def literals(code: str) -> Iterator[Found]:
    """Yield each string with the variables, calls, keywords and dict keys that lead to it."""
    open_ones, last, last_end = [_Bracket()], "", -1
    for token in _TOKEN.finditer(code):
        top, mark = open_ones[-1], token["mark"]
        path = ".".join(filter(None, (top.outer, top.key)))[-300:]
        if token["name"]:
            last, last_end = token["name"], token.end()
        elif mark is None:
            span = token.span("block" if token["long"] else "text")
            text = code[span[0] : span[1]]
            is_key = code[token.end() : token.end() + 1] == ":"
            names_it = top.indexed or (top.looks_up and not top.key)
            yield ("" if is_key or names_it else path), *span
            last = text[:80]
            if top.looks_up and not top.key:
                top.outer, top.looks_up = f"{top.outer}.{last.lstrip('-')}", False
        elif mark in "([{":
            follows = last_end == token.start()
            callee = last if follows and mark == "(" else ""
            looks_up = bool(_LOOKS_UP.search(callee))
            own = "credentials" if _SIGNS_IN.search(callee) else callee.rpartition(".")[2]
            # Only a class or a setter, such as `BasicAuth` or `set_password`, names its arguments.
            named = own == "credentials" or own[:1].isupper() or own.startswith("set_")
            outer = f"{path}.{own}" if named else path
            inner = _Bracket(outer, "", looks_up, (last or "_") if follows and mark == "[" else "")
            open_ones = [*open_ones[-_MOST_BRACKETS:], inner]
        elif mark in ")]}":
            if len(open_ones) > 1:
                open_ones.pop()
            last = f"{top.indexed}.{last}"[-300:] if top.indexed else ""
            last_end = token.end()
        elif mark in ":=":
            top.key = top.key or last  # an annotation does not replace the name before it
        elif mark == "\n@@":
            open_ones = [_Bracket()]
        elif mark in ",;" or (mark == "\n" and len(open_ones) == 1):
            top.key = last = ""


def settings(text: str) -> Iterator[Found]:
    """Yield each value of YAML, TOML or INI with the keys and the section that it stands under."""
    section, above = "", list[tuple[int, str]]()
    for line in _LINE.finditer(text):
        if line["section"] or line[0].startswith(("@@", "diff ")):
            section, above = line["section"] or "", []
            continue
        depth, name, value = len(line["indent"]), line["name"], line["value"].strip()
        if not (name or value):
            continue
        above = [item for item in above[-_MOST_BRACKETS:] if item[0] < depth]
        if name and value in ("", "|", ">", "|-", ">-"):
            above.append((depth, name))
        elif name or above:
            path = ".".join(filter(None, (section, *(key for _, key in above), name)))
            yield path, line.start("value"), line.start("value") + len(value)
