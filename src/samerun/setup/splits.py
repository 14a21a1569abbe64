"""Splitting a dataset so that each part remembers where it came from."""

from __future__ import annotations

import numbers
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from samerun.adapters import objects
from samerun.adapters.registry import ancestry
from samerun.core.dtypes import Array
from samerun.core.errors import UsageError
from samerun.setup import registry
from samerun.setup.describe import as_node
from samerun.setup.graph import Node
from samerun.setup.introspection import qualified
from samerun.setup.reader import Reader


class Part(list[Any]):
    """A part of a sequence. A plain list could not be tied to its lineage."""


def split(
    dataset: Any,
    *fractions: float | int | Iterable[int],
    seed: int | None = None,
    stratify: str | int | Callable[[Any], Any] | None = None,
) -> tuple[Any, ...]:
    """Split a dataset repeatably. Return what is left over, then each part that was asked for.

    `describe` and recordings show each part's parent, fraction and seed. Parts keep the dataset's
    order, or an index list's. No global random state is used.

    Args:
        dataset: A torch dataset, a sequence, an array or a DataFrame.
        *fractions: One for each part: a float from 0 to 1 for a share of the dataset, an int for
            a number of samples, or a list of indices.
        seed: Decides which samples go where. None means 0.
        stratify: A key or index into a sample, or a function of it, that gives its label. Each
            part then gets the labels in proportion.

    Example:
        >>> train, test = samerun.split(list(range(100)), 0.2, seed=1)
        >>> len(train), len(test)
        (80, 20)
        >>> samerun.describe(test).tables[0].arguments["seed"]
        1
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(
        dataset, dict
    ):
        raise UsageError(
            f"split needs a dataset with a length and indices, not a {type(dataset).__name__}"
        )
    if not fractions:
        raise UsageError("split needs at least one fraction, count or index list")
    total = len(dataset)
    wanted = [_size_or_indices(fraction, total) for fraction in fractions]
    chosen = [item for item in wanted if not isinstance(item, int)]
    free = np.ones(total, bool)
    for indices in chosen:
        free[indices] = False
    if total - free.sum() != sum(map(len, chosen)):
        raise UsageError("split was given the same index twice")
    if (asked := sum(item for item in wanted if isinstance(item, int))) > free.sum():
        raise UsageError(f"split was asked for {asked} samples of {free.sum()}")
    # RandomState, because NumPy promises never to change its streams.
    random = np.random.RandomState(seed or 0)
    order = random.permutation(np.flatnonzero(free))
    if stratify is not None:
        order = _interleaved(order, _labels(dataset, stratify), random)
    parts = []
    for item in wanted:
        parts.append(np.sort(order[:item]) if isinstance(item, int) else item)
        order = order[item:] if isinstance(item, int) else order

    reader = Reader()
    common = reader.read_all([("seed", seed), ("stratify", stratify)])
    shares = [
        {
            "fraction": reader.read(asked if isinstance(asked, numbers.Real) else "indices"),
            **_summary(indices),
        }
        for asked, indices in zip(fractions, parts, strict=True)
    ]
    rest = np.sort(order)
    parent, results = as_node(reader, dataset), []
    for indices, share in zip(
        [rest, *parts], [{"taken": shares, **_summary(rest)}, *shares], strict=True
    ):
        results.append(part := _take(dataset, indices))
        arguments = {**common, **share, "parent": parent}
        registry.set_lineage(
            part, Node(type(part).__name__, qualified(type(part)), "data", arguments)
        )
    return tuple(results)


def _size_or_indices(fraction: Any, total: int) -> int | Array:
    if isinstance(fraction, Iterable) and not isinstance(fraction, str):
        indices = np.array(list(fraction))
        if indices.size and (indices.dtype.kind not in "iu" or indices.ndim != 1):
            raise UsageError("an index list must hold whole numbers")
        if indices.size and not (indices.min() >= 0 and indices.max() < total):
            raise UsageError(f"an index list must lie between 0 and {total - 1}")
        return indices.astype(np.int64)
    if (
        isinstance(fraction, numbers.Integral)
        and not isinstance(fraction, bool)
        and int(fraction) >= 0
    ):
        return int(fraction)
    if isinstance(fraction, float | np.floating) and 0 <= fraction <= 1:
        return round(float(fraction) * total)
    raise UsageError(f"{fraction!r} is neither a fraction from 0 to 1, a count nor an index list")


def _labels(dataset: Any, stratify: Any) -> Sequence[Any]:
    frame = objects.is_frame(type(dataset))
    if frame and not callable(stratify):
        by_place = stratify not in dataset.columns and isinstance(stratify, int)
        labels = (dataset.iloc[:, stratify] if by_place else dataset[stratify]).tolist()
    else:
        rows = dataset.iloc if frame else dataset
        samples = (rows[index] for index in range(len(dataset)))
        labels = [
            stratify(sample) if callable(stratify) else sample[stratify] for sample in samples
        ]
    return [repr(label.tolist() if hasattr(label, "tolist") else label) for label in labels]


def _interleaved(order: Array, labels: Sequence[Any], random: np.random.RandomState) -> Array:
    """Spread each label evenly along `order`, so that any stretch has the labels in proportion."""
    places = defaultdict(list)
    for place, index in enumerate(order.tolist()):
        places[labels[index]].append(place)
    keys = np.empty(len(order))
    for group in places.values():
        # A random offset, or all the labels with one sample would gather in the middle.
        keys[group] = (np.arange(len(group)) + random.random_sample()) / len(group)
    return order[np.argsort(keys, kind="stable")]


def _summary(indices: Array) -> dict[str, Any]:
    return {
        "length": len(indices),
        "indices": xxhash.xxh3_64_hexdigest(indices.astype("<i8").tobytes()),
    }


def _take(dataset: Any, indices: Array) -> Any:
    names = ancestry(type(dataset))
    if objects.is_frame(type(dataset)):
        return dataset.iloc[indices]
    if "torch.Dataset" in names:
        return sys.modules["torch"].utils.data.Subset(dataset, indices.tolist())
    if "tensorflow.Tensor" in names:
        return sys.modules["tensorflow"].gather(dataset, indices)
    if objects.is_tensor(type(dataset)):
        return dataset[indices]
    return Part(dataset[index] for index in indices.tolist())
