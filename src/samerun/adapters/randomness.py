"""The states of random generators, the global ones included."""

import ctypes
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from samerun.adapters.registry import ancestry


def is_generator(value: object) -> bool:
    """Whether `value` is a random generator of Python, NumPy or torch."""
    kinds = {
        "random.Random",
        "numpy.Generator",
        "numpy.RandomState",
        "numpy.BitGenerator",
        "torch.Generator",
    }
    return not kinds.isdisjoint(ancestry(type(value)))


def get_state(generator: Any) -> Any:
    """Return a generator's state as plain values and tensors."""
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return [version, np.array(words, np.uint32), spare]
    if hasattr(generator, "manual_seed"):
        return generator.get_state()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    """Undo `get_state`."""
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


class GlobalRandomness:
    """The global states of Python, NumPy and torch, as an object with a state dict."""

    def state_dict(self) -> dict[str, Any]:
        states = {"python": get_state(random), "numpy": get_state(np.random)}
        if (torch := sys.modules.get("torch")) is not None:
            states["torch"] = torch.get_rng_state()
            if torch.cuda.is_initialized():
                states["cuda"] = torch.cuda.get_rng_state_all()
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        set_state(random, states["python"])
        set_state(np.random, states["numpy"])
        if "torch" in states:
            torch = sys.modules["torch"]
            torch.set_rng_state(states["torch"])
            if "cuda" in states and torch.cuda.is_available():
                torch.cuda.init()  # or an earlier manual_seed, still queued, would come after this
                torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


def fingerprints(generators: Sequence[Any] = ()) -> list[Any]:
    """Return the state of each global generator, and of `generators`, in a form that is quick to
    get and to compare. It draws nothing, and waits for no device."""
    torch = sys.modules["torch"]
    numpy = sys.modules.get("numpy.random")
    devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    found: list[Any] = [random.getstate(), numpy and _numpy_fingerprint(numpy.get_bit_generator())]
    found += [(g.initial_seed(), g.get_offset()) for g in devices]
    for generator in (torch.default_generator, *generators):
        if hasattr(generator, "manual_seed"):
            found.append(xxhash.xxh3_64_intdigest(generator.get_state().numpy()))
        else:
            found.append(repr(get_state(generator)))
    return found


def _numpy_fingerprint(generator: Any) -> Any:
    if type(generator).__name__ != "MT19937":
        return repr(generator.state)
    # Its `state` copies 624 words one by one. These bytes are those words, and the position.
    return xxhash.xxh3_64_intdigest(ctypes.string_at(generator.ctypes.state_address, 625 * 4))
