"""A checkpoint as named values, for `diff` and `show`."""

from functools import partial
from pathlib import Path

from samerun.core.description import Setup
from samerun.core.entry import Entry
from samerun.core.errors import FormatError
from samerun.core.run import Run, Step
from samerun.storage import layout
from samerun.storage.checkpoints.folder import KIND, CheckpointFile, State, Tagged
from samerun.storage.checkpoints.ranks import finished_sets
from samerun.storage.in_memory import ArraySource, leaf_entry, numbered


class CheckpointRun(Run):
    """One document or, for a folder, every rank's document of its latest checkpoint."""

    flat = holds_weights = True

    def __init__(self, path: Path) -> None:
        layout.check_manifest(path if path.is_dir() else path.parent, KIND)
        paths = [path]
        if path.is_dir():
            if not (finished := finished_sets(path)):
                raise FormatError(f"{path} holds no finished checkpoint")
            paths = list(finished[0].paths.values())
        self._files = [CheckpointFile(one) for one in paths]
        for file in self._files:
            file.verify()
        self.path, self.world_size = paths[0] if len(paths) == 1 else path, len(paths)
        self.steps, self.cut_short = {rank: [0] for rank in range(len(paths))}, {}

    def setup_of(self, rank: int) -> Setup:
        return self._files[rank if rank < self.world_size else 0].saved.setup

    def read_step(self, rank: int, step: int) -> Step:
        file = self._files[rank]
        return Step(numbered((_entry(file, *leaf) for leaf in file.leaves()), rank=rank))


def _entry(file: CheckpointFile, name: str, state: State) -> Entry:
    if not isinstance(state, Tagged):
        return leaf_entry(name, state)
    if state.tag != "tensor":
        return leaf_entry(name, state.tag if state.note is None else f"{state.tag} {state.note}")
    stored = file.stored(state)
    source = ArraySource(partial(file.view, stored))
    return Entry(
        kind="value",
        name=name,
        dtype=stored.dtype,
        shape=stored.shape,
        shard=file.shard(state),
        source=source,
    )
