"""A DataLoader whose order and augmentation depend only on a seed and the epoch."""

from __future__ import annotations

import itertools
import random
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from samerun.adapters.torch import compat
from samerun.core.errors import UsageError, warn

_PLANNED_AT_ONCE = 256


def _derived(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _borrowed(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Put the random states back afterwards, so that loading cannot move the model's dropout."""
    python, numpy = random.getstate(), cast(Any, np.random.get_state(legacy=False))
    if "key" in numpy["state"]:  # NumPy takes it back a word at a time, and faster from a list
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    states = [(g, g.get_state()) for g in (torch.default_generator, *generators)]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)


class _Batches(torch.utils.data.Dataset[Any]):
    """Loads and collates one planned batch, seeding each sample."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._batched = loader.batch_sampler is not None
        inner = loader.dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        self._at_once = self._batched and bool(getattr(inner, "__getitems__", None))

    def __getitem__(self, planned: list[tuple[Any, int]]) -> Any:
        with _borrowed():
            if self._at_once:
                _seed_globals(_derived(planned))
                return self._collate(self.dataset.__getitems__([index for index, _ in planned]))  # type: ignore[attr-defined]
            samples: Any = []
            for index, seed in planned:
                _seed_globals(seed)
                samples.append(self.dataset[index])
            return self._collate(samples if self._batched else samples[0])


class _Plan:
    """The sampler of the inner loader. Each pass is given its batches anew."""

    batches: Iterator[list[tuple[Any, int]]] = iter(())

    def __iter__(self) -> Iterator[list[tuple[Any, int]]]:
        return self.batches


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(own: Callable[[int], None] | None, number: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own
    if own is not None:
        own(number)


def _has_own_iter(loader: DataLoader[Any]) -> bool:
    """torchdata's loader has one too, which gives the same batches as torch's."""
    owner = next(cls for cls in type(loader).__mro__ if "__iter__" in vars(cls))
    return owner is not DataLoader and not owner.__module__.startswith("torchdata.")


class ResumableLoader:
    """What `resumable` returns. Other attributes are those of the loader that it wraps."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.loader, self.seed = loader, seed
        self._epoch = self._position = 0
        self._stream: Iterator[Any] | None = None
        self._own_pass: Iterator[Any] | None = None
        self._iterable = isinstance(loader.dataset, IterableDataset)
        if self._iterable and not (
            hasattr(loader.dataset, "state_dict") and hasattr(loader.dataset, "load_state_dict")
        ):
            raise UsageError(
                "an iterable dataset can resume only with its own state_dict and load_state_dict"
            )
        if self._iterable and loader.num_workers:
            raise UsageError(
                "workers keep their own copies of an iterable dataset; use "
                "num_workers=0, or torchdata's StatefulDataLoader"
            )
        self._plan = _Plan()
        self._inner: Any = DataLoader(
            _Batches(loader),
            batch_size=None,
            sampler=self._plan,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(),
            **{
                name: getattr(loader, name)
                for name in (
                    "num_workers",
                    "pin_memory",
                    "timeout",
                    "multiprocessing_context",
                    "prefetch_factor",
                    "persistent_workers",
                )
            },
        )
        self._inner.stands_for = weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, from 0; once a pass has run out, the next."""
        return self._epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the number of its batches that have been delivered."""
        state = {"seed": self.seed, "epoch": self._epoch, "position": self._position}
        return {**state, "dataset": self.dataset.state_dict()} if self._iterable else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`."""
        if self._iterable:
            self.dataset.load_state_dict(state["dataset"])
        self.seed, self._epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._stream = self._own_pass = None

    def __iter__(self) -> Iterator[Any]:
        rest = self._streamed if self._iterable else self._indexed
        if _has_own_iter(self.loader):
            rest = self._streamed_by_subclass if self._iterable else self._indexed_by_subclass
        started_at = self._position
        delivered = yield from rest()
        if started_at and not delivered:  # the last pass stopped on the epoch's last batch
            yield from rest()

    def _next_epoch(self) -> None:
        self._epoch, self._position, self._stream = self._epoch + 1, 0, None

    def _indexed(self) -> Generator[Any, None, bool]:
        delivered = False
        for batch in self._batches_from(self._position):
            self._position, delivered = self._position + 1, True
            yield batch
        self._next_epoch()
        return delivered

    def _batches_from(self, position: int) -> Iterator[Any]:
        self._plan.batches = itertools.islice(self._planned(self._epoch), position, None)
        return cast(Iterator[Any], iter(self._inner))

    def _indexed_by_subclass(self) -> Generator[Any, None, bool]:
        """A subclass may drop, split or prefetch batches, so only its own pass, run again from the
        epoch's start, leads to a position."""
        if self._own_pass is None:
            whole = self._through_subclass(partial(self._batches_from, 0), 0)
            self._own_pass = itertools.islice(whole, self._position, None)
        delivered = False
        try:
            for batch in self._own_pass:
                self._position, delivered = self._position + 1, True
                yield batch
        except (Exception, KeyboardInterrupt):  # its pass is over, and the epoch is not
            self._own_pass = None
            raise
        self._own_pass = None
        self._next_epoch()
        return delivered

    def _streamed_by_subclass(self) -> Generator[Any, None, bool]:
        delivered = False
        for batch in self._through_subclass(self._streamed, self._position):
            delivered = True
            yield batch
        return delivered

    def _through_subclass(self, batches: Callable[[], Iterator[Any]], first: int) -> Iterator[Any]:
        """Run the subclass's `__iter__` over `batches()`, with seeded random states of its own."""
        epoch, own, asked = self._epoch, None, []
        generators = self._start_epoch(epoch)

        def plain_iter() -> Iterator[Any]:
            asked.append(True)
            return batches()

        for number in itertools.count(first):
            with _borrowed(generators), compat.iterating_over(self.loader, plain_iter):
                _seed_globals(seed := _derived(self.seed, epoch, "subclass", number))
                for generator in generators:
                    generator.manual_seed(seed)
                own = iter(self.loader) if own is None else own
                taken = list(itertools.islice(own, 1))
            if not taken:
                return
            if not asked and number == epoch == 0:
                warn(
                    f"{type(self.loader).__name__} does not call DataLoader.__iter__, so it "
                    "resumes exactly only if each pass follows from the global random states alone"
                )
            yield taken[0]

    def _start_epoch(self, epoch: int) -> list[torch.Generator]:
        """Tell the samplers of the epoch, and return the generators that they draw from."""
        loader = self.loader
        samplers: list[Any] = [loader.sampler, loader.batch_sampler]
        for sampler in samplers:
            samplers += [inner] if (inner := getattr(sampler, "sampler", None)) is not None else []
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        return [
            g for s in samplers if isinstance(g := getattr(s, "generator", None), torch.Generator)
        ]

    def _planned(self, epoch: int) -> Iterator[list[tuple[Any, int]]]:
        """Run the loader's own sampler under private random states; yield indices with seeds."""
        loader, generators = self.loader, self._start_epoch(epoch)
        batches, seen = None, Counter[str]()
        for chunk in itertools.count():
            with _borrowed(generators):
                _seed_globals(seed := _derived(self.seed, epoch, "order", chunk))
                for generator in generators:
                    generator.manual_seed(seed)
                if batches is None:
                    batches = (
                        iter(loader.batch_sampler)
                        if loader.batch_sampler is not None
                        else ([i] for i in loader.sampler)
                    )
                planned = [list(batch) for batch in itertools.islice(batches, _PLANNED_AT_ONCE)]
            for batch in planned:
                seeds = []
                for index in batch:
                    key = repr(index.tolist() if hasattr(index, "tolist") else index)
                    seen[key] += 1  # a sample that is drawn again in an epoch is augmented anew
                    seeds.append((index, _derived(self.seed, epoch, key, seen[key])))
                yield seeds
            if len(planned) < _PLANNED_AT_ONCE:
                return

    def _streamed(self) -> Generator[Any, None, bool]:
        loader, delivered, size = self.loader, False, self.loader.batch_size or 1
        while True:
            with _borrowed():
                if self._stream is None:
                    getattr(loader.dataset, "set_epoch", int)(self._epoch)
                    _seed_globals(_derived(self.seed, self._epoch))
                    self._stream = iter(loader.dataset)
                _seed_globals(_derived(self.seed, self._epoch, self._position))
                samples: Any = list(itertools.islice(self._stream, size))
                last = len(samples) < size
                wanted = samples and not (last and loader.drop_last)
                batch = (
                    loader.collate_fn(samples if loader.batch_size else samples[0])
                    if wanted
                    else None
                )
            self._position += 1
            if last:
                self._next_epoch()
            if wanted:
                delivered = True
                yield batch
            if last:
                return delivered
