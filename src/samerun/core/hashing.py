"""The hash that identifies a tensor's bytes."""

import xxhash

from samerun.core.dtypes import Array, as_bytes
from samerun.core.errors import FormatError
from samerun.core.pieces import pieces


def content_hash(array: Array) -> str:
    """Return the XXH3-128 hash of an array's bytes, in row-major order."""
    if array.flags.c_contiguous:
        return xxhash.xxh3_128_hexdigest(as_bytes(array).data)
    state = xxhash.xxh3_128()
    for piece in pieces(array):
        state.update(as_bytes(piece).data)
    return state.hexdigest()


def verified(array: Array, expected: str, what: str) -> Array:
    """Return `array` if it has the hash that it was stored under."""
    if content_hash(array) != expected:
        raise FormatError(f"{what} is damaged: its bytes do not match their hash")
    return array
