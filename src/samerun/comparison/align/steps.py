"""Which step of which rank is compared with which."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from msgspec import structs

from samerun.comparison.align.alignment import Alignment, Match
from samerun.comparison.align.early_runs import as_seen_early
from samerun.comparison.align.entries import Identity, align_by_name, identity
from samerun.comparison.align.files import align_runs
from samerun.comparison.align.gather import gather
from samerun.comparison.align.rename import RenamedRun, Renames, read_renames
from samerun.comparison.align.shards import content, made_whole, place
from samerun.comparison.align.stopped import over_common_steps
from samerun.comparison.align.training import align_training
from samerun.comparison.correspondence import Correspondence
from samerun.core.entry import Entry
from samerun.core.globs import Globs
from samerun.core.run import Run, Step
from samerun.storage.opening import RunLike, open_run


class StepPairing:
    """Two runs side by side. Steps pair by number, and so do ranks, unless they are gathered."""

    across_ranks = False
    left_out: Sequence[str] = ()
    """Sentences on steps that are not compared."""

    def __init__(
        self,
        reference: RunLike,
        candidate: RunLike,
        rename: Renames | None = None,
        gather: bool = False,
    ) -> None:
        one, other = over_common_steps(open_run(reference), open_run(candidate))
        self.rename: dict[str, Any] = read_renames(rename)
        self.runs = align_runs(one, RenamedRun(other, self.rename) if self.rename else other)
        self.gathered = gather or (
            one.world_size != other.world_size and any(run.sharded or run.flat for run in self.runs)
        )
        start = max(run.start for run in self.runs)
        self.steps = sorted(
            {s for run in self.runs for ss in run.steps.values() for s in ss if s >= start}
        )

    def align(self, match: Match, ignore: Globs) -> Alignment:
        """Pair the entries of a step that `read` or `stretches` gave."""
        rank, reference, candidate = match
        ours, theirs = (run.coverage is not None for run in self.runs)
        if ours and not theirs:
            reference = as_seen_early(reference, candidate)
        elif theirs and not ours:
            candidate = as_seen_early(candidate, reference)
        aligned = align_by_name(Match(rank, reference, candidate), ignore)
        return align_training(aligned, self.runs[0].never_called + self.runs[1].never_called)

    def correspondence(self) -> Correspondence | None:
        """Return what has been paired by content, which here is nothing."""
        return None

    def stretches(self, step: int) -> Iterator[list[Match]]:
        """Yield one of `steps`: whole or, if it is very long, a stretch at a time."""
        if self.gathered or self.across_ranks or any(run.sharded or run.flat for run in self.runs):
            yield self.read(step)
            return
        ranks = (_stretches(self.runs, rank, step) for rank in self._ranks(step))
        for matches in zip_longest(*ranks):
            yield list(filter(None, matches))

    def _ranks(self, step: int) -> list[int]:
        ranks = {r for run in self.runs for r in run.steps if run.has_step(r, step)}
        early = any(run.coverage is None for run in self.runs)  # those recorded no children
        return sorted(ranks.difference(*(run.children for run in self.runs if early)))

    def read(self, step: int) -> list[Match]:
        """Read one of `steps` whole."""
        if self.gathered:
            return gather(
                *(
                    {
                        r: read_step(run, r, step)
                        for r in {0: 0, **run.steps, **run.cut_short}
                        if r not in run.children
                    }
                    for run in self.runs
                )
            )
        ranks = self._ranks(step)
        ours, theirs = ({rank: read_step(run, rank, step) for rank in ranks} for run in self.runs)
        if any(run.sharded or run.flat for run in self.runs):
            places = [
                {(rank, identity(e)): place(e) for rank in ranks for e in side[rank].entries}
                for side in (ours, theirs)
            ]
            unlike = {key[1] for key, at in places[0].items() if places[1].get(key, at) != at}
            ours, theirs = made_whole(ours, unlike), made_whole(theirs, unlike)
        return [Match(rank, ours[rank], theirs[rank]) for rank in ranks]


class Replicas(StepPairing):
    """One run's ranks side by side: each weight against the value that most of its holders have."""

    across_ranks = True

    def __init__(self, run: RunLike) -> None:
        opened = open_run(run)
        super().__init__(opened, opened)

    def read(self, step: int) -> list[Match]:
        run = self.runs[0]
        holders: dict[object, list[Entry]] = defaultdict(list)
        ranks = [rank for rank in run.steps if rank not in run.children]
        for rank in ranks:
            for entry in read_step(run, rank, step).entries:
                # The last step's update shows in no later step.
                last = entry.kind == "update" and step == self.steps[-1]
                if (entry.kind == "parameter" or last) and not entry.buffer:
                    holders[identity(entry), place(entry)].append(entry)
        # After the last update, one rank often evaluates or saves by itself.
        absent = [
            r
            for r in ranks
            if not run.has_step(r, step) and (step != self.steps[-1] or r in run.cut_short)
        ]
        # Ranks that agree must not vouch for one whose weights pair with nobody's.
        if paired := {e.rank for entries in holders.values() if entries[1:] for e in entries}:
            absent += {entries[0].rank for entries in holders.values()} - paired
        matches = {
            rank: Match(rank, Step(), Step(finished=rank not in absent)) for rank in sorted(ranks)
        }
        for entries in holders.values():
            votes = Counter(map(content, entries))
            usual = max(entries, key=lambda entry: votes[content(entry)])
            for rank in [*(entry.rank for entry in entries if entry is not usual), *absent]:
                matches[rank].reference.entries.append(structs.replace(usual, rank=rank))
            for entry in entries:
                if entry is not usual:
                    matches[entry.rank].candidate.entries.append(entry)
        return list(matches.values())


def _stretches(runs: tuple[Run, Run], rank: int, step: int) -> Iterator[Match]:
    """Read both sides in step. An entry waits until its partner has come, or cannot any more."""
    readers = [
        run.read_stretches(rank, step)
        if run.has_step(rank, step)
        else iter([read_step(run, rank, step)])
        for run in runs
    ]
    latest = [next(reader) for reader in readers]
    if all(side.whole for side in latest):
        yield Match(rank, *latest)
        return
    waiting: list[dict[Identity, Entry]] = [{}, {}]
    fresh: list[Step | None] = [*latest]
    while any(fresh):
        ready: list[list[Entry]] = [[], []]
        for own, stretch in enumerate(fresh):
            for entry in stretch.entries if stretch else ():
                if (partner := waiting[1 - own].pop(identity(entry), None)) is not None:
                    ready[own].append(entry)
                    ready[1 - own].append(partner)
                else:
                    waiting[own][identity(entry)] = entry
        fresh = [next(reader, None) for reader in readers]
        for own in (0, 1):
            if fresh[1 - own] is None and not (any(fresh) and waiting[1 - own]):
                ready[own] += waiting[own].values()
                waiting[own].clear()
        sides = (
            replace(
                side,
                entries=sorted(entries, key=attrgetter("position")),
                whole=side.whole and not side.entries,
            )
            for side, entries in zip(latest, ready, strict=True)
        )
        yield Match(rank, *sides)


def read_step(run: Run, rank: int, step: int) -> Step:
    """Read a step. One that the rank lacks is empty, and unfinished if the rank was cut short."""
    if run.has_step(rank, step):
        return run.read_step(rank, step)
    return Step(finished=rank not in run.cut_short if rank < run.world_size else run.complete)
