"""Telling a secret by its form, whatever its name.

detect-secrets has the tokens of cloud and developer services. Those that it lacks, mostly of
machine-learning services, stand here.
"""

import re
from collections.abc import Iterator
from functools import cache

from samerun.core.errors import warn

SELF_EVIDENT = re.compile(
    r"(?<=://)(?:[^\s/\"']{1,500}|[\w.-]{1,80}:(?!\d+/)[^\s@\"']{1,200})(?=@)"
    r"|\b(?:(?:hf|gsk|r8|npm|api_org)_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}"
    r"|(?:github_pat|wandb_v1)_\w{20,}|(?:glpat|nvapi|GOCSPX)-[\w-]{20,}|(?:xai|pplx)-[A-Za-z0-9]{30,}"
    r"|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w.-]{20,}"
    r"|dapi[0-9a-f]{32}|dckr_pat_[\w-]{20,}|hv[sb]\.[\w-]{24,}|[rs]k_(?:live|test)_\w{16,})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=PRIVATE KEY-----)(?:\n-(?!-{4})|[\w\s+/=:,\\])+"
    r"""|(?<=login\(key=["'])\w{20,}"""
)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_NO_TOKEN = re.compile(
    r"[a-z]{0,15}(?:[A-Z]{1,5}[a-z]{2,15})+[A-Z]{0,4}(?:\d[dD]?)?|[0-9a-f]{16}|[0-9a-f]{40}|\d+"
)
"""Class names, hashes and numbers. Loading detect-secrets for them would slow every recording."""
_WORD = re.compile(r"""[^\s"'`,()]{16,2000}""")
_REST_OF_TOKEN = re.compile(r"[\w.+/=-]*")
_NOT_TOKENS = ("BasicAuthDetector", "IPPublicDetector", "PrivateKeyDetector")


def token_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where detect-secrets' patterns find a token."""
    for word in _WORD.finditer(text):
        if all(_NO_TOKEN.fullmatch(run[:100]) for run in _LONG_RUN.findall(word[0])):
            continue
        found = [match for pattern in _patterns() for match in pattern.finditer(word[0])]
        if found:
            # Some of its patterns stop short of a token's end.
            rest = _REST_OF_TOKEN.match(word[0], max(match.end() for match in found))
            assert rest is not None
            yield word.start() + min(match.start() for match in found), word.start() + rest.end()


@cache
def _patterns() -> list[re.Pattern[str]]:
    try:
        from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    except ImportError as error:  # in another environment's Python, whose run must go on
        warn(f"fewer kinds of token are masked, since detect-secrets is missing: {error}")
        return []
    kinds: dict[str, type] = get_mapping_from_secret_type_to_class()
    lists = (getattr(k, "denylist", ()) for k in kinds.values() if k.__name__ not in _NOT_TOKENS)
    return [pattern for listed in lists if isinstance(listed, list | tuple) for pattern in listed]
