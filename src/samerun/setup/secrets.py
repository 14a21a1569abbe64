"""Masking secrets before any text is stored."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache

MASK = "***"
ADVICE = (
    "this looks like a secret, which would be published with the component. "
    "Read it from the environment inside the function"
)

_ALWAYS = {
    "password", "passwd", "pwd", "passphrase", "secret", "secrets", "apikey", "credential",
    "credentials", "authorization", "auth", "cookie", "pat", "signature", "sig",
    "pgpassword", "authtoken", "accesstoken", "apitoken", "secretkey", "accesskey",
}  # fmt: skip
_KEY_AFTER = {
    "api", "access", "secret", "private", "license", "auth", "account", "encryption", "signing",
    "ssh", "subscription", "wandb", "openai", "aws", "hf", "client", "app",
}  # fmt: skip
_TOKEN_OF_A_MODEL = {
    "cls", "class", "sep", "pad", "bos", "eos", "eot", "unk", "mask", "start", "end", "stop",
    "special", "image", "video", "audio", "next", "last", "first", "per", "max", "min", "num",
    "blank", "delimiter", "prefix", "suffix", "new", "register",
}  # fmt: skip
_HARMLESS = re.compile(r"(?i)true|false|none|null|\d{0,6}|\*+|<[^<>]{1,30}>|\[[A-Z]{1,12}\]")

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
_IN_TEXT = [re.compile(_NAME + r"""=(?P<value>[^\s"'=,;&)\\][^\s"'=,;&)]*)""")]
_IN_FILES = [
    re.compile(r"\b(?:ENV|ARG) (?P<name>\w{1,80}) +(?P<value>\S.*)"),  # a Dockerfile
    re.compile(r"(?m)^[-+ \t]{0,80}(?P<name>[A-Za-z_][\w.-]{0,80}) ?[:=] +(?P<value>[^\s\"'].*)$"),
]
_SELF_EVIDENT = re.compile(
    r"(?<=://)(?:[^\s/\"']{1,500}|[\w.-]{1,80}:(?!\d+/)[^\s@\"']{1,200})(?=@)"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=PRIVATE KEY-----)(?:\n-(?!-{4})|[\w\s+/=:,\\])+"
    r"""|(?<=login\(key=["'])\w{20,}"""
)


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """`api_key` and `hub_token` name secrets; `cls_token`, `max_tokens` and `key` do not."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    words = words[:-1] if words[-1:] in (["str"], ["string"]) else words
    before, last = ["", "", *words][-2:]
    if last == "token":
        return before not in _TOKEN_OF_A_MODEL
    if last in ("key", "keys", "tokens"):
        return before in _KEY_AFTER
    if last in ("pwd", "pass", "pat", "signature", "sig"):  # too common alone
        return before in _KEY_AFTER | {"db", "amz", "goog", "github"}
    return last in _ALWAYS or (
        bool({"password", "secret"} & set(words)) and last in ("id", "value")
    )


def is_secret(name: str, value: object) -> bool:
    """Whether `value` is to be masked under this name. Flags and small counts are not."""
    if type(value) in (bool, float, type(None)) or not is_secret_name(name):
        return False
    if isinstance(value, str | int) and name.lower().endswith(("token", "auth")):
        return not _HARMLESS.fullmatch(str(value))
    return type(value) in (int, bytes, list, tuple, dict) or (
        isinstance(value, str) and bool(value)
    )


def mask_code(text: str) -> str:
    """Mask the secrets in source code, where only a literal can be one."""
    return _mask(text, _IN_CODE)


def mask_text(text: str) -> str:
    """Mask the secrets in a value, such as a URL or a command."""
    return text if len(text) < 6 else _mask(text, _IN_CODE + _IN_TEXT)


def mask_diff(text: str) -> str:
    """Mask the secrets in a diff, which may touch code, shell and configuration files."""
    text = _mask(text, _IN_CODE + _IN_TEXT + _IN_FILES)
    for name, value in os.environ.items():
        if len(value) >= 8 and is_secret(name, value):
            text = text.replace(value, MASK)
    return text


def mask_argv(argv: Sequence[str]) -> list[str]:
    """Mask `--hub_token X Y`, `--hub_token=X`, `hub_token=X` and `--opts API_KEY X`."""
    masked, name = [], ""
    for word in argv:
        key, equals, value = word.partition("=")
        if name and not word.startswith("--") and is_secret(name, word):
            masked.append(MASK)
            name = name if name.endswith("s") else ""  # `--api_keys` takes several
            continue
        masked.append(f"{key}={MASK}" if equals and is_secret(key, value) else mask_text(word))
        name = word if not equals and re.fullmatch(r"-[\w.-]+|[A-Z][A-Z_.]+", word) else ""
    return masked


def find_secret(code: str) -> int | None:
    """Return the line, from 0, of the first literal in `code` that looks like a secret."""
    starts = [match.start() for match in _SELF_EVIDENT.finditer(code) if "{" not in match[0]]
    for pattern in _IN_CODE[:2]:
        matches = (
            m for m in pattern.finditer(code) if len(m["value"]) >= 8 and "{" not in m["value"]
        )
        starts += [match.start() for match in matches if is_secret(match["name"], match["value"])]
    return code.count("\n", 0, min(starts)) if starts else None


def _mask(text: str, patterns: list[re.Pattern[str]]) -> str:
    text = _SELF_EVIDENT.sub(MASK, text)
    for pattern in patterns:
        text = pattern.sub(_masked_value, text)
    return text


def _masked_value(match: re.Match[str]) -> str:
    name = match["name"]
    in_url = match[0][0] in "?&" and name in ("key", "sig", "signature")
    before, value = match[0][: match.start("value") - match.start()], match["value"]
    if in_url or is_secret(name, value):
        return before + MASK
    # A harmless name may hold a secret one, as with JSON in a string.
    quoted = match.re is _IN_CODE[0] or match.re is _IN_CODE[1]
    return before + (match.re.sub(_masked_value, value) if quoted else value)
