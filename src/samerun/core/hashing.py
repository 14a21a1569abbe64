"""The hash that identifies a tensor's bytes."""

import xxhash

from samerun.core.dtypes import Array, as_bytes
from samerun.core.errors import FormatError


def content_hash(array: Array) -> str:
    """Return the XXH3-128 hash of a contiguous array's bytes."""
    return xxhash.xxh3_128_hexdigest(as_bytes(array).data)


def verified(array: Array, expected: str, what: str) -> Array:
    """Return `array` if it has the hash that it was stored under."""
    if content_hash(array) != expected:
        raise FormatError(f"{what} is damaged: its bytes do not match their hash")
    return array
