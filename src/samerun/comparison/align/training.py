"""Pairing what a training loop does around its models: loss scales, optimizers, recomputation."""

from collections import defaultdict
from collections.abc import Container, Iterator

import numpy as np
from msgspec import structs

from samerun.comparison.align.alignment import RESCALED, Alignment, Pair
from samerun.core.dtypes import family, widen
from samerun.core.entry import LATER_WEIGHT_KINDS, TRAINING_KINDS, WEIGHT_VALUE_KINDS, Entry
from samerun.core.precision import coarser
from samerun.core.text import plain
from samerun.storage.in_memory import ArraySource

_SCALED = ("loss", "gradient", "input_gradient", "parameter_gradient")


def align_training(aligned: Alignment, never_called: Container[str]) -> Alignment:
    """Put both runs' gradients on one loss scale, and drop the pairs that mean no difference."""
    training = [pair for pair in aligned.pairs if pair.entry.kind in TRAINING_KINDS]
    usual = ("loss_scale", "recomputed")
    if all(p.reference and p.candidate and p.entry.kind not in usual for p in training):
        return aligned
    left_out: dict[str, None] = {}
    pairs = list(_on_one_scale(_without_skipped(aligned.pairs, left_out)))
    pairs = list(_with_first_passes(pairs, aligned))
    pairs = list(_without_harmless(pairs, never_called, left_out))
    return aligned._replace(pairs=pairs, left_out=(*aligned.left_out, *left_out))


def _without_skipped(pairs: list[Pair], left_out: dict[str, None]) -> list[Pair]:
    """Where both GradScalers skip a step, which gradients overflowed is a matter of rounding."""
    kept, skipping = [], False
    for pair in reversed(pairs):
        r, c = pair.reference, pair.candidate
        if pair.entry.kind in ("skipped", "update"):
            skipping = pair.entry.kind == "skipped" and bool(r and c)
        digests = [side.digest for side in (r, c) if side and side.digest]
        overflowed = any(d.nonfinite for d in digests) and len({d.hash for d in digests}) > 1
        if skipping and overflowed and pair.entry.kind in _SCALED[1:]:
            left_out["Gradients that overflowed in a step that both GradScalers skipped."] = None
        else:
            kept.append(pair)
    return kept[::-1]


def _on_one_scale(pairs: list[Pair]) -> Iterator[Pair]:
    scales = [1.0, 1.0]
    for pair in pairs:
        if pair.entry.kind == "loss_scale":
            for side, entry in enumerate((pair.reference, pair.candidate)):
                if entry and entry.dtype and entry.full and entry.size == 1:
                    scales[side] = float(entry.source.view(entry).reshape(-1)[0]) or 1.0
        elif scales[0] != scales[1] and pair.entry.kind in _SCALED and pair.candidate:
            factor = scales[0] / scales[1]
            yield structs.replace(pair, candidate=_times(pair.candidate, factor), rescaled=factor)
        else:
            yield pair


def _times(entry: Entry, factor: float) -> Entry:
    if entry.digest is None or family(entry.dtype or "") != "float" or not factor > 0:
        return entry
    digest = entry.digest
    digest = structs.replace(
        digest, hash=f"{digest.hash}{RESCALED}{factor}", norm=digest.norm * factor,
        low=digest.low * factor, high=digest.high * factor,
    )  # fmt: skip
    source = ArraySource(
        lambda: np.asarray(widen(entry.source.view(entry)) * factor), entry.source.sketch(entry)
    )
    return structs.replace(
        entry, dtype="float64" if entry.dtype == "float64" else "float32", digest=digest,
        source=source, precision=coarser(entry.dtype, entry.precision),
        computed_in=coarser(entry.dtype, entry.computed_in),
    )  # fmt: skip


def _with_first_passes(pairs: list[Pair], aligned: Alignment) -> Iterator[Pair]:
    """A recomputed output that repeats its first pass says nothing new. One that does not meets
    the other run's recomputed output or, failing that, its nearest first pass."""
    firsts: list[dict[object, list[Entry]]] = [defaultdict(list), defaultdict(list)]
    if any(pair.entry.kind == "recomputed" for pair in pairs):
        for known, step in zip(firsts, aligned[1:3], strict=True):
            for entry in step.entries:
                if entry.kind == "output" and entry.digest:
                    known[entry.model, entry.name].append(entry)
    for pair in pairs:
        if pair.entry.kind != "recomputed":
            yield pair
            continue
        sides, key = [pair.reference, pair.candidate], (pair.entry.model, pair.entry.name)
        strays = [
            e
            for e, known in zip(sides, firsts, strict=True)
            if e and e.digest and known[key] and all(o.digest != e.digest for o in known[key])
        ]
        for side, known in enumerate(firsts if strays else ()):
            alike = [e for e in known[key] if e.shape == strays[0].shape] or known[key]
            if sides[side] is None and alike:
                nearest = min(alike, key=lambda entry: _sketch_distance(entry, strays[0]))
                sides[side] = structs.replace(nearest, kind="recomputed", call=pair.entry.call)
        if strays and sides[0] and sides[1]:
            yield Pair(sides[0], sides[1], sides[0], pair.position, pair.ignored)


def _sketch_distance(one: Entry, other: Entry) -> float:
    a, b = (e.source.sketch(e) * (e.digest.peak if e.digest else 0) for e in (one, other))
    return float(np.linalg.norm(a - b)) if a.shape == b.shape else np.inf


def _without_harmless(
    pairs: list[Pair], never_called: Container[str], left_out: dict[str, None]
) -> Iterator[Pair]:
    """Drop the entries of one run alone that leave nothing unchecked, or that can be listed."""
    sides = [[p.reference for p in pairs], [p.candidate for p in pairs]]
    stepped = [any(e and e.kind == "update" for e in side) for side in sides]
    models = [{e.model for e in side if e and e.kind in WEIGHT_VALUE_KINDS} for side in sides]
    optimized = {p.entry.model for p in pairs if p.entry.kind == "update"}
    # A weight that has no gradient, or that only one run has at all, is no setting.
    idle: set[object] = {
        (p.entry.model, p.entry.name, p.entry.call)
        for p in pairs
        if p.entry.kind == "optimizer_gradient" and p.entry.constant
    }
    lone = (p.entry for p in pairs if not (p.reference and p.candidate))
    idle |= {(entry.model, entry.name, None) for entry in lone if entry.kind == "parameter"}
    for pair in pairs:
        entry, lacking = pair.entry, int(pair.candidate is None)
        having = ("candidate", "reference")[lacking]
        if (pair.reference and pair.candidate) or entry.kind not in TRAINING_KINDS:
            yield pair
        elif entry.kind == "loss":
            left_out[f"A loss that only the {having} called backward on."] = None
        elif entry.kind == "weight":
            if entry.model in never_called:
                left_out[f"The weights of {plain(entry.model or '')}, in the {having} alone."] = (
                    None
                )
            elif (
                entry.model not in models[lacking]
                and stepped[lacking]
                and entry.model not in optimized
            ):
                yield pair
        elif entry.kind in LATER_WEIGHT_KINDS:
            continue
        elif entry.kind == "skipped":
            yield pair
        elif not stepped[lacking]:
            left_out[f"An optimizer step that only the {having} made, beyond its weights."] = None
        elif (
            entry.kind == "settings"
            and not {(entry.model, entry.name, n) for n in (entry.call, None)} & idle
        ):
            yield pair
