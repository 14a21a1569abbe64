"""Masking secrets before any text is stored."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import xxhash

from samerun.setup import secret_paths
from samerun.setup.secret_forms import SELF_EVIDENT, token_spans
from samerun.setup.secret_names import is_named_secret, is_secret, is_secret_name

__all__ = [
    "ADVICE", "MASK", "find_secret", "is_named_secret", "is_same_text", "is_secret",
    "is_secret_name", "mask_argv", "mask_code", "mask_diff", "mask_pair", "mask_text",
]  # fmt: skip

MASK = "***"
ADVICE = (
    "this looks like a secret, which would be published with the component. "
    "Read it from the environment inside the function"
)

_NAME = r"(?<![\w.-])(?P<name>[A-Za-z_][\w.-]{0,80})"
_QUOTED = r"""(?P<value>(?<=")[^"\n]+(?=")|(?<=')[^'\n]+(?='))"""
_GAP = r"[ \t]{0,9}(?:\n[-+]?[ \t]{0,40})?"  # a formatter's line break, in a diff too
_OPENING = r"""[rbf]?(?:\\?"|'|"{3}|'{3})"""
_ANNOTATION = r"(?: ?: ?[\w.\[\]]{1,40}(?: ?\| ?\w{1,40}){0,3})?"
_ASSIGNMENT = r"""\s{0,9}(?:=|:(?![-+\s]{0,60}["']{3}))(?: ?\()?"""  # not a class and its docstring
_IN_CODE = [
    re.compile(rf"""{_NAME}(?:\\?["'])?\]?{_ANNOTATION}{_ASSIGNMENT}{_GAP}{_OPENING}{_QUOTED}"""),
    re.compile(
        r"""["']-{0,2}(?P<name>[A-Za-z_][\w.-]{0,80})["'],"""
        rf"(?:{_GAP}(?:type|required)=\w+,){{0,2}}{_GAP}(?:default=)?{_OPENING}{_QUOTED}"
    ),
    re.compile(r"""[?&;](?P<name>[\w.-]{1,80})=(?P<value>[^\s&;"'#]+)"""),
    re.compile(r"""(?<![\w-])--(?P<name>[\w.-]{1,80})(?:=| +(?!-))["']?(?P<value>[^\s"']+)"""),
    re.compile(r"""["'](?P<name>[A-Za-z][\w-]{0,80}): (?P<value>[^"'\n{]+)(?=["'])"""),  # a header
]
_IN_TEXT = [re.compile(_NAME + r"""=(?P<value>[^\s"'=,;&)\\][^\s"',;&)]*)""")]
_IN_FILES = [re.compile(r"\b(?:ENV|ARG) (?P<name>\w{1,80}) +(?P<value>\S.*)")]  # a Dockerfile
_ARGUMENT = r"""["']?(?P<value>(?![-$<{])[^\s"'\\;&|]+)"""
_SPACE = r"""(?: {1,9}|["'],\s{0,40}["'])"""  # between the words of a command, also in a list
_IN_COMMANDS = [
    re.compile(start.replace("~", _SPACE) + _ARGUMENT)
    for start in (
        r"\b(?:wandb|swanlab|vault|comet)~login(?:~--[\w-]+(?:[= ]http\S+)?){0,5}~",
        r"\b(?:login|sshpass|mysql\w*)\b[^\n]{0,200}?~-p~?",
        r"\b(?:curl|wget)\b[^\n]{0,500}?~(?:-u~?|--user(?:=|~))[\"']?[^\s:]{1,80}:",
        r"\blogin \S{1,80}\s{1,20}password ",  # .netrc
    )
]
_SET_BY_COMMAND = re.compile(rf"\b(?:set|setenv|config) +{_NAME} +{_ARGUMENT}")
_HASHED = re.compile(r" #[0-9a-f]{8}")
_REMEMBERED_CHARACTERS = 300


def mask_code(text: str) -> str:
    """Mask the secrets in source code, where only a literal can be one."""
    return _mask(_in_literals(text), _IN_CODE)


def mask_text(text: str) -> str:
    """Mask the secrets in a value, such as a URL, a command, JSON or YAML."""
    if len(text) < 6:
        return text
    return _short_text(text) if len(text) <= _REMEMBERED_CHARACTERS else _any_text(text)


def mask_diff(text: str) -> str:
    """Mask the secrets in a diff, which may touch code, shell and configuration files."""
    return _without_variables([_mask(_any_text(text), _IN_FILES)])[0]


def mask_argv(argv: Sequence[str]) -> list[str]:
    """Mask `--hub_token X Y`, `--hub_token=X`, `hub_token=X` and `--set wandb.api_key X`."""
    masked: list[str] = []
    name = ""
    for word in argv:
        key, equals, value = word.partition("=")
        command = " ".join([*masked[-12:], word]) if len(word) < 500 else ""
        found = (m for pattern in _IN_COMMANDS for m in pattern.finditer(command))
        if any(match.end() == len(command) for match in found) and " " not in word:
            masked.append(MASK)
        elif name and not word.startswith("--") and is_secret(name, word):
            masked.append(MASK)
            name = name if name.endswith("s") else ""  # `--api_keys` takes several
        else:
            masked.append(f"{key}={MASK}" if equals and is_secret(key, value) else mask_text(word))
            is_name = re.fullmatch(r"-[\w.-]+|[A-Z][A-Z_.]+|\w+[._][\w.]+", word)
            # The first word is the program, and `secrets.yaml` is a file.
            name = word if is_name and (word[0] == "-" or is_secret_name(word)) else ""
    return _without_variables(masked)


def mask_pair(pair: Any) -> Any:
    """Mask a list or tuple of a name and its value, as `items()` gives or headers are written."""
    if len(pair) != 2 or not all(type(item) is str for item in pair):
        return pair
    is_name = re.fullmatch(r"[\w.-]+", pair[0]) and not re.fullmatch(r"[a-z_]+", pair[1])
    return type(pair)([pair[0], MASK]) if is_name and is_named_secret(*pair) else pair


def is_same_text(one: str, other: str) -> bool:
    """Whether two logged strings were equal. A masked one ends with its hash, and two releases of
    samerun may not mask the same parts."""
    if one == other:
        return True
    pairs = ((one, other), (other, one))
    hashes = [text[-8:] for text in (one, other) if MASK in text and _HASHED.fullmatch(text[-10:])]
    if len(hashes) == 2:
        return hashes[0] == hashes[1]
    return bool(hashes) and any(
        masked.endswith(f" #{xxhash.xxh32_hexdigest(plain.encode())}") for masked, plain in pairs
    )


def find_secret(code: str) -> int | None:
    """Return the line, from 0, of the first literal in `code` that surely is a secret."""
    starts = [match.start() for match in SELF_EVIDENT.finditer(code) if "{" not in match[0]]
    for pattern in _IN_CODE[:2]:
        matches = (
            m for m in pattern.finditer(code) if len(m["value"]) >= 8 and "{" not in m["value"]
        )
        starts += [m.start() for m in matches if is_named_secret(m["name"], m["value"])]
    return code.count("\n", 0, min(starts)) if starts else None


def _any_text(text: str) -> str:
    return _in_settings(_mask(_in_literals(text), _IN_CODE + _IN_TEXT))


_short_text = lru_cache(maxsize=4096)(_any_text)


def _in_literals(code: str, depth: int = 0) -> str:
    pieces, done = [], 0
    for path, start, end in secret_paths.literals(code):
        text = code[start:end]
        if is_secret(path, text):
            text = MASK
        elif len(text) > 6 and depth < 2:  # it may hold a command, JSON or YAML
            lines = (_in_settings(_mask(line, _IN_TEXT)) for line in text.split("\\n"))
            text = _in_literals("\\n".join(lines), depth + 1)
        pieces += [code[done:start], text]
        done = end
    return "".join([*pieces, code[done:]])


def _in_settings(text: str) -> str:
    found = secret_paths.settings(text)
    values = ((path, start, end, text[start:end]) for path, start, end in found)
    return _covered(
        text,
        (
            (start, end)
            for path, start, end, value in values
            if MASK not in value and is_secret(path, value.strip("\"',"))
        ),
    )


def _covered(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        pieces += [text[done:start], MASK]
        done = end
    return "".join([*pieces, text[done:]])


def _without_variables(texts: list[str]) -> list[str]:
    """Mask the values of secret environment variables, which a shell may have put anywhere."""
    for name, value in os.environ.items():
        if len(value) >= 8 and is_named_secret(name, value):
            texts = [text.replace(value, MASK) for text in texts]
    return texts


def _mask(text: str, patterns: list[re.Pattern[str]]) -> str:
    text = SELF_EVIDENT.sub(MASK, text)
    text = _covered(text, token_spans(text))
    for pattern in _IN_COMMANDS:
        text = _covered(text, (match.span("value") for match in pattern.finditer(text)))
    for pattern in (*patterns, _SET_BY_COMMAND):
        text = pattern.sub(_masked_value, text)
    return text


def _masked_value(match: re.Match[str]) -> str:
    name = match["name"]
    in_url = match[0][0] in "?&" and name in ("key", "sig", "signature")
    before, value = match[0][: match.start("value") - match.start()], match["value"]
    if in_url or is_secret(name, value):
        return before + MASK
    # A harmless name may hold a secret one, as with JSON in a string.
    nested = match.re in (*_IN_CODE[:2], *_IN_TEXT) and value.count("=") < 20
    return before + (match.re.sub(_masked_value, value) if nested else value)
