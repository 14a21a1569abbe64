"""Finding the lines at fault, by following values through the operations of two runs.

The suspects are the operations between the last values that both runs share and the wrong tensor.
Those that start from shared values rank first, and an edited line ranks above one that both runs
have word for word.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from samerun.comparison.blame.flow import Flow, Place, only_copies, place, read_by, words
from samerun.comparison.blame.values import Pool
from samerun.core.entry import Entry
from samerun.core.operation import Divergence, Line, Operation, SourceLine, Value
from samerun.core.precision import mantissa_bits

MOST_LINES = 3
_UNEDITED = 0.2
"""The weight of a line that has the same text, operators and arguments in both runs."""
_RESHAPES = 0.6
"""That of an operation which only rearranges or rescales a shared value, as refactors do."""
_NEXT_LINE = 0.5
"""How much of a line's weight passes to the lines that feed it, or that it feeds."""
_TWIN = 2.0
"""That of an operation which gives the wrong form of a value that the other run is after too."""
_SHOWN = 0.05
"""A line is listed if it has this share of the first one's weight."""
_MOST_ROUNDINGS = 300


class Evidence(NamedTuple):
    """One run's operations, the entry that differs in it, and the name of the culprit there."""

    operations: Sequence[Operation]
    entry: Entry | None
    module: str | None


class _Vote(NamedTuple):
    weight: float
    line: Line
    at: int


def find_lines(
    reference: Evidence,
    candidate: Evidence,
    error: float | None,
    drift: float,
    backward: bool,
    twins: bool,
) -> tuple[tuple[SourceLine, ...], Divergence | None]:
    """Return each run's likeliest lines, and what happens at the candidate's first.

    `error` is the relative error of the entry that differs, and `drift` that of what came before.
    `twins` says that the two runs were compared entry by entry, and not aligned.
    """
    flows = Flow(reference.operations), Flow(candidate.operations)
    tolerance = _tolerance([*flows[0].values(), *flows[1].values()], error, drift)
    pools = [Pool(flow.values(), tolerance) for flow in flows]
    ours, theirs = (
        _Side(evidence, flows[n], flows[1 - n], pools[1 - n], tolerance, backward)
        for n, evidence in enumerate((reference, candidate))
    )
    if not twins and (ours.starts_apart or theirs.starts_apart):
        return (), None  # as under another batch size, where every value is another
    ranked = ours.ranked(theirs), theirs.ranked(ours)
    lines = tuple(
        SourceLine(name, v.line.file, v.line.line, side.flow.operations[v.at].name, v.line.text)
        for name, side, votes in (("reference", ours, ranked[0]), ("candidate", theirs, ranked[1]))
        for v in votes
    )
    return lines, theirs.divergence(ranked[1], ours) if ranked[1] else None


def _tolerance(values: list[Value], error: float | None, drift: float) -> float:
    """Return a distance that lies between rounding and the fault, on a logarithmic scale."""
    bits = min(filter(None, map(mantissa_bits, {value.dtype for value in values})), default=23)
    noise = max(drift, 0.5**bits)
    fault = min(error, 1.0) if error and math.isfinite(error) else 1.0
    return min(math.sqrt(noise * fault), _MOST_ROUNDINGS * noise, fault / 2)


def _reads_values(operation: Operation, phase: str) -> bool:
    """`ones_like` and `new_zeros` read only a shape, and autograd detaches what it saves."""
    name = operation.name
    idle = name == "detach" or name.endswith("_like") or name.startswith("new_")
    return operation.phase == phase and not idle


@dataclass
class _Side:
    evidence: Evidence
    flow: Flow
    other_flow: Flow
    other: Pool
    tolerance: float
    backward: bool
    _given: dict[str, Pool] = field(default_factory=dict)

    @cached_property
    def suspects(self) -> dict[int, list[Value]]:
        entry, flow = self.evidence.entry, self.flow
        if entry and entry.digest:
            end = flow.maker_of(entry.digest.hash, (entry.step, entry.position))
            if end is not None:
                return flow.suspects([end], self.other)
        # No operation gave it as it was compared: it is a sum, or rows that were picked out.
        phase = "backward" if self.backward else "forward"
        own = [
            at
            for at, operation in enumerate(flow.operations)
            if (operation.module, operation.phase) == (self.evidence.module, phase)
            and not all(map(self.other.has, operation.results))
        ]
        return flow.suspects([at for at in own if at not in flow.users] or own[-1:], self.other)

    @cached_property
    def wrong(self) -> Pool:
        """The values on the way to the wrong tensor."""
        inner = (value for at in self.suspects for value in self.flow.operations[at].inner)
        followed = (value for values in self.suspects.values() for value in values)
        return Pool([*followed, *(v for v in inner if not self.other.has(v))], self.tolerance)

    @property
    def starts_apart(self) -> bool:
        """Whether a tensor that was given to the suspects is not among the other run's at all."""
        flow = self.flow
        return any(
            source is None and self.other.find(value).kind not in ("same", "rearranged")
            for at in self.suspects
            for value, source in zip(flow.operations[at].operands, flow.sources[at], strict=True)
        )

    def ranked(self, other: "_Side") -> list[_Vote]:
        """Return the likeliest lines, best first."""
        best: dict[Place, _Vote] = {}
        for at, weight in self._weights(other).items():
            for vote in self._votes(at, weight):
                if vote.weight > best.get(place(vote.line), (0.0,))[0]:
                    best[place(vote.line)] = vote
        votes = sorted(best.values(), key=lambda vote: (-vote.weight, vote.at))[:MOST_LINES]
        return [vote for vote in votes if vote.weight >= _SHOWN * votes[0].weight]

    def _weights(self, other: "_Side") -> dict[int, float]:
        """Weigh each operation by how near it is to where the runs part."""
        flow, weights = self.flow, dict[int, float]()
        parted: dict[int, float] = {}
        """The suspects by which the runs have parted, and the weight that each passes on."""
        twinned: set[int] = set()
        for at, results in self.suspects.items():
            sources = [source for source in flow.sources[at] if source is not None]
            twin = any(map(other.is_after, results))
            moved = all(self.other.find(v).kind in ("rearranged", "scaled") for v in results)
            inherited = [parted[s] * self._step(s, at) for s in sources if s in parted]
            if inherited or twin or not moved:
                parted[at] = min(inherited, default=1.0)
            after_twin = not twinned.isdisjoint(sources)
            weights[at] = parted.get(at, _RESHAPES) * (_TWIN if twin and not after_twin else 1)
            if at in parted and not inherited and self._acts_alike(at):
                parted[at] *= _UNEDITED  # it was given something else, so look back and not ahead
            if twin or after_twin:
                twinned.add(at)
        starts = [at for at in weights if weights.keys().isdisjoint(flow.sources[at])]
        # An operation that was left out, or a wrong operand, leaves its mark just before.
        pending = [(at, min(weights[at], 1.0)) for at in starts]
        for at, weight in pending:
            operation = flow.operations[at]
            for value, source in zip(operation.operands, flow.sources[at], strict=True):
                if source is not None and not other.gives(operation.name, value):
                    share = weight * self._step(source, at) * 0.99
                    if share > max(weights.get(source, 0), _SHOWN):
                        weights[source] = share
                        pending.append((source, share))
        return weights | dict.fromkeys(self._untracked(other), 2 * _TWIN)

    def is_after(self, value: Value) -> bool:
        """Whether this run has another form of the value, on the way to its tensor."""
        kind, partner, _ = self.wrong.find(value)
        if kind == "rearranged" and partner is not None:
            return value.shape in self.wrong.shapes[partner.digest.hash]
        return kind in ("near", "scaled")

    def gives(self, name: str, value: Value) -> bool:
        """Whether this run gives the value to such an operator too, on the way to its tensor."""
        if name not in self._given:
            alike = (self.flow.operations[at] for at in self.suspects)
            given = (v for operation in alike if operation.name == name for v in operation.operands)
            self._given[name] = Pool(given, self.tolerance)
        return self._given[name].has(value)

    def _step(self, source: int, at: int) -> float:
        lines = (self.flow.operations[n].line for n in (source, at))
        return 1.0 if next(lines) == next(lines) else _NEXT_LINE

    def _untracked(self, other: "_Side") -> list[int]:
        """Return the first operation whose result autograd follows in one run only."""
        if not self.backward:
            return []
        ours, theirs = self._tracking, other._tracking
        for at, operation in enumerate(self.flow.operations):
            for value, source in zip(operation.operands, self.flow.sources[at], strict=True):
                partner = self.other.find(value).partner if self.other.has(value) else None
                uses = ours.get(value.digest.hash), partner and theirs.get(partner.digest.hash)
                if operation.phase == "forward" and all(uses) and uses[0] != uses[1]:
                    assert uses[1]
                    if value.tracked not in uses[1] or len(uses[0] or ()) == 1:
                        return [at if source is None else source]
        return []

    @cached_property
    def _tracking(self) -> dict[str, set[bool]]:
        uses: dict[str, set[bool]] = {}
        for operation in self.flow.operations:
            if operation.phase == "forward" and operation.name != "detach":
                for value in operation.operands:
                    uses.setdefault(value.digest.hash, set()).add(value.tracked)
        return uses

    def _is_edited(self, line: Line) -> bool:
        return words(line) not in self.other_flow.texts

    def _acts_alike(self, at: int) -> bool:
        """Whether the other run has the same words, and they did the same there."""
        operation = self.flow.operations[at]
        if operation.line is None or self._is_edited(operation.line):
            return False
        deed = words(operation.line), operation.name, operation.arguments
        return only_copies(operation) or deed in self.other_flow.deeds

    def _votes(self, at: int, weight: float) -> Iterator[_Vote]:
        """Share an operation's weight among its line and the lines that decide what that does."""
        operation = self.flow.operations[at]
        if (line := operation.line) is None:
            return
        edited, alike = self._is_edited(line), self._acts_alike(at)
        callers = [each for each in operation.stack if each.origin != "torch"]
        callers = callers[callers.index(line) + 1 :] if line in callers else []
        behind = [read for read in line.reads if place(read) not in self.flow.running]
        if not (edited or alike):  # the same words did something else, so the edit lies behind
            readers = line, *callers[:2]
            behind = [read for each in readers for read in read_by(each, self.flow.running)]
            behind += operation.construction
        behind = list(filter(self._is_edited, [*behind, *callers]))
        if operation.made_at and not (edited or alike or behind):
            behind = [operation.made_at]  # a layer has its settings from there
        hidden = not (edited or alike) and bool(behind)
        own = weight * (_NEXT_LINE if hidden else _UNEDITED if alike else 1)
        yield _Vote(own, line, at)
        for number, each in enumerate(behind):
            yield _Vote((weight if hidden else own * _NEXT_LINE) * 0.9**number, each, at)
        layer = [operation.made_at, *operation.stack[:1]] if operation.made_at else []
        for each in filter(None, [operation.forward_line, *layer]):
            yield _Vote(own * (_NEXT_LINE if self._is_edited(each) else _UNEDITED), each, at)

    def _harmless(self, phase: str) -> set[Place]:
        """Return the edited lines whose every result is, or only leads to, one of the other run."""
        flow, cleared, lines = self.flow, set[int](), dict[Place, bool]()
        own = [at for at, operation in enumerate(flow.operations) if operation.phase == phase]
        for at in reversed(own):
            operation = flow.operations[at]
            takers = list(flow.users.get(at, ()))
            for (
                n
            ) in takers:  # a detached copy has the same value, and stands in for it from then on
                takers += flow.users.get(n, ()) if flow.operations[n].name == "detach" else ()
            users = [n for n in takers if _reads_values(flow.operations[n], phase)]
            shared = all(map(self.other.has, operation.results))
            if at not in self.suspects and (shared or (users and cleared.issuperset(users))):
                cleared.add(at)
            if operation.line and operation.name != "detach" and self._is_edited(operation.line):
                where = place(operation.line)
                lines[where] = lines.get(where, True) and at in cleared
        return {where for where, is_cleared in lines.items() if is_cleared}

    def divergence(self, votes: list[_Vote], other: "_Side") -> Divergence:
        """Say what happens at the first line, and how many other edits are harmless."""
        operation = self.flow.operations[votes[0].at]
        alike = (other.flow.operations[at] for at in other.suspects)
        given = Pool(operation.operands, self.tolerance)
        twin = next(
            (o for o in alike if o.name == operation.name and all(map(given.has, o.operands))), None
        )
        likeness = [other.wrong.find(value) for value in self.suspects.get(votes[0].at, ())[:1]]
        harmless = self._harmless(operation.phase) - {place(vote.line) for vote in votes[:1]}
        return Divergence(
            operands_agree=votes[0].at in self.suspects
            and all(map(self.other.has, operation.operands)),
            factor=next((one.factor for one in likeness if one.kind == "scaled"), None),
            arguments=(twin.arguments, operation.arguments)
            if twin and twin.arguments != operation.arguments
            else None,
            backward=operation.phase == "backward",
            harmless_edits=len(harmless),
        )
