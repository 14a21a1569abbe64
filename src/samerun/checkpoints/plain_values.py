"""Small immutable values as text, and back. Only the types listed here are ever constructed."""

import datetime
import decimal
import fractions
import importlib
import uuid
import zoneinfo
from collections.abc import Callable
from functools import partial
from typing import Any

from samerun.adapters.registry import ancestry

BASES = (str, bytes, int, float)
"""The types whose subclasses are kept as their plain value."""


def _moment(kind: Any, text: str) -> Any:
    """Read a time, which its zone's name and its `fold` follow."""
    moment, zone, fold = text.split(" ")
    value = kind.fromisoformat(moment).replace(fold=int(fold))
    return value.replace(tzinfo=zoneinfo.ZoneInfo(zone)) if zone else value


def _of_pandas(text: str) -> Any:
    pandas, (name, value, zone) = importlib.import_module("pandas"), text.split(" ")
    if name == "Timedelta":
        return pandas.Timedelta(value)
    if name == "Timestamp":
        return pandas.Timestamp(value).tz_convert(zone) if zone else pandas.Timestamp(value)
    return pandas.NA if name == "NAType" else pandas.NaT


FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": partial(int, base=16),
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "str": lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
    "date": datetime.date.fromisoformat,
    "datetime": partial(_moment, datetime.datetime),
    "time": partial(_moment, datetime.time),
    "timedelta": lambda text: datetime.timedelta(microseconds=int(text)),
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
    "UUID": uuid.UUID,
    "range": lambda text: range(*map(int, text.split())),
    "pandas": _of_pandas,
}


def to_text(value: Any) -> tuple[str, str] | None:
    """Return a key of `FROM_TEXT` and the text that it reads, or None for any other value."""
    kind = type(value)
    if kind in (str, bytes, bytearray):
        return kind.__name__, (value.encode(errors="surrogatepass") if kind is str else value).hex()
    if kind in (complex, datetime.date, decimal.Decimal, fractions.Fraction, uuid.UUID):
        return kind.__name__, str(value)
    if kind in (datetime.datetime, datetime.time):
        return kind.__name__, f"{value.isoformat()} {_zone(value)} {value.fold}"
    if kind is datetime.timedelta:
        return "timedelta", str(value // datetime.timedelta(microseconds=1))
    if kind is range:
        return "range", f"{value.start} {value.stop} {value.step}"
    if "pandas.NAType" in ancestry(kind):
        return "pandas", "NAType  "
    if ancestry(kind) & {"pandas.Timestamp", "pandas.Timedelta", "pandas.NaTType"}:
        return "pandas", f"{kind.__name__} {value.isoformat()} {_zone(value)}"
    return None


def _zone(value: Any) -> str:
    return getattr(getattr(value, "tzinfo", None), "key", None) or ""
