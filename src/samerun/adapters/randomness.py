"""The states of random generators, the global ones included."""

import random
import sys
from typing import Any

import numpy as np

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
