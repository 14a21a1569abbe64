"""Learning the other ranks' answers to one question, with no collective that could hang."""

from collections import Counter
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from samerun.adapters.torch import compat

PATIENCE = timedelta(seconds=30)
_asked: Counter[str] = Counter()


def answers_of(question: str, answer: str, ranks: list[int]) -> dict[int, str | None]:
    """Publish this rank's answer, and return each rank's. One that does not come is None."""
    store = compat.default_store()
    _asked[question] += 1
    keys = {rank: f"samerun/{question}/{_asked[question]}/{rank}" for rank in ranks}
    store.set(keys[dist.get_rank()], answer)
    with suppress(RuntimeError):  # the time is up
        store.wait(list(keys.values()), PATIENCE)
    return {r: store.get(key).decode() if store.check([key]) else None for r, key in keys.items()}
