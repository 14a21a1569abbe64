"""Telling a secret by the names that lead to it, such as `wandb.key` or `credentials.value`."""

import re
from functools import lru_cache

_ALWAYS = {
    "password", "passwords", "passwd", "passphrase", "secret", "secrets", "apikey", "apikeys",
    "credential", "credentials", "creds", "authorization", "auth", "cookie", "cookies", "bearer",
    "jwt", "dsn", "webhook",
}  # fmt: skip
_SERVICES = {
    "wandb", "openai", "anthropic", "aws", "hf", "huggingface", "comet", "neptune", "mlflow",
    "clearml", "kaggle", "azure", "gcp", "github", "gitlab", "slack", "stripe", "cohere", "groq",
    "gemini", "mistral", "together", "replicate", "pinecone", "roboflow", "ngc",
}  # fmt: skip
_KEY_AFTER = _SERVICES | {
    "api", "access", "secret", "private", "license", "auth", "account", "encryption", "signing",
    "ssh", "subscription", "client", "app", "master", "service", "login", "sas", "deploy",
}  # fmt: skip
_PASSWORD_AFTER = _KEY_AFTER | {
    "db", "database", "amz", "goog", "user", "admin", "root", "smtp", "ftp", "proxy", "redis",
    "mysql", "postgres", "mongo",
}  # fmt: skip
_TOKEN_OF_A_MODEL = {
    "cls", "class", "sep", "pad", "bos", "eos", "eot", "unk", "mask", "start", "end", "stop",
    "special", "image", "video", "audio", "next", "last", "first", "per", "max", "min", "num",
    "blank", "delimiter", "prefix", "suffix", "new", "register", "sub",
}  # fmt: skip
_RUN_TOGETHER = re.compile(
    r"([a-z]+?)(token|password|passwd|secret)|([a-z]*?(?:api|access|secret|private|wandb))(key)"
)
_COMMON = ("pwd", "pw", "pass", "pat", "signature", "sig")
"""Too common alone: a folder, a forward pass, a pattern."""
_HARMLESS = re.compile(r"(?i)true|false|none|null|\d{0,6}|\*+|<[^<>]{1,30}>|\[[A-Z]{1,12}\]")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+/=-]{20,500}")


def _words(name: str) -> list[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[-200:])]
    words = words[:-1] if words[-1:] in (["str"], ["string"]) else words
    if words and (match := _RUN_TOGETHER.fullmatch(words[-1])):
        start = match[1] or match[3]
        words[-1:] = ["api" if match[3] else start, match[2] or match[4]]
    return words


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """`api_key` and `hub_token` name secrets; `cls_token`, `max_tokens` and `key` do not."""
    words = _words(name)
    before, last = ["", "", *words][-2:]
    if last == "token":
        return before not in _TOKEN_OF_A_MODEL
    if last in ("key", "keys", "tokens"):
        return before in _KEY_AFTER
    if last in _COMMON:
        return before in _PASSWORD_AFTER
    return last in _ALWAYS or (
        bool({"password", "secret"} & set(words)) and last in ("id", "value")
    )


@lru_cache(maxsize=4096)
def lies_in_a_secret(path: str) -> bool:
    """Whether a name on the way holds secrets. A model may well have a part named `token`."""
    parts = path.split(".")[-64:]
    return any(
        is_secret_name(".".join(parts[max(at - 1, 0) : at + 1])) and part.lower() != "token"
        for at, part in enumerate(parts[:-1])
        if not part.isdecimal()
    )


def is_named_secret(name: str, value: object) -> bool:
    """Whether this very name says that `value` is a secret. Flags and small counts are none."""
    if type(value) in (bool, float, type(None)) or not is_secret_name(name):
        return False
    if isinstance(value, str | int) and name.lower().endswith(("token", "auth")):
        return not _HARMLESS.fullmatch(str(value))
    return type(value) in (int, bytes, list, tuple, dict) or (
        isinstance(value, str) and bool(value)
    )


def is_secret(path: str, value: object) -> bool:
    """Whether `value` is to be masked where these names, joined by dots, lead to it."""
    if is_named_secret(path, value):
        return True
    if not isinstance(value, str):
        return False
    if "." in path and lies_in_a_secret(path):
        return not _HARMLESS.fullmatch(value)
    doubt = _doubtful_word(path)
    if doubt in ("pwd", "pw"):
        return not (_HARMLESS.fullmatch(value) or re.match(r"[/~.$]|\w:\\", value))
    return bool(doubt and len(value) <= 500 and _RANDOM.fullmatch(value))


@lru_cache(maxsize=4096)
def _doubtful_word(path: str) -> str:
    """Return the last word of a name if, with it, the value decides."""
    last = ["", *_words(path)][-1]
    return last if last in (*_COMMON, "key", "keys") else ""
