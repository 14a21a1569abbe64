"""Choosing the next experiment on two programs, from the cheapest up, until there is an answer."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from samerun.comparison.blame.evidence import compiled_in
from samerun.comparison.compare import compare
from samerun.comparison.result import Comparison, Culprit
from samerun.core.errors import CommandError, UsageError
from samerun.core.inquiry import Inquiry
from samerun.core.operation import SCRIPT
from samerun.core.precision import mantissa_bits
from samerun.core.run import Run
from samerun.workflows.check import CAUSES, NO_CAUSE, confirmed_causes, held_still
from samerun.workflows.programs import Program

_HALF = frozenset({"float16", "bfloat16"})
_NOISE_RUNS = 2
"""With one, a clean run at a high learning rate still raised a false alarm now and then."""


class Investigation:
    """Compares the first `steps` steps of two programs."""

    def __init__(
        self, reference: Program, candidate: Program, steps: int, ignore: Sequence[str] = ()
    ) -> None:
        self._programs, self._steps, self._ignore = (reference, candidate), steps, ignore
        self._mode: dict[str, Any] = {}
        """The options under which the difference has been found, and is followed further."""
        self._aligned = False
        self._remarks: list[str] = []
        self._causes: tuple[str, ...] | None = None

    @property
    def is_repeatable(self) -> bool:
        """Whether the reference gives the same run each time, if only with its seeds held."""
        return self._causes is None or bool(self._programs[0].logbook.held)

    def answer(self) -> Comparison:
        """Run what it takes to name the line."""
        result = self._first()
        if result.verdict not in ("identical", "close") and not self._repeats(result):
            result = self._hold_still(result)
        if self.is_repeatable:
            result = self._against_eager(self._settled(result))
        if self.is_repeatable and not (result.culprit and result.culprit.reason == "compiler"):
            result = self._with_lines(self._widened(result))
        if self._causes is not None and not (self.is_repeatable and result.verdict == "different"):
            result = replace(result, verdict="inconclusive", culprit=None, first=None)
        inquiry = Inquiry(
            (self._programs[0].name, self._programs[1].name),
            tuple(self._programs[0].logbook.experiments), self._causes is not None,
            tuple(dict.fromkeys(self._remarks)),
        )  # fmt: skip
        return replace(result, inquiry=inquiry, causes=self._causes or ())

    def verdict(self) -> Comparison:
        """Run only what it takes to tell a difference from rounding."""
        result = self._settled(self._first())
        return result if result.verdict == "different" else self._widened(result)

    def _runs(self, why: str, candidate_ops: str = "", **options: Any) -> list[Run]:
        options = {"stop_after": self._steps, **self._mode, **options}
        theirs = {**options, "ops": candidate_ops} if candidate_ops else options
        return [self._programs[0].run(why, **options), self._programs[1].run(why, **theirs)]

    def _compare(self, runs: Sequence[Run], **options: Any) -> Comparison:
        return compare(*runs, ignore=self._ignore, align=self._aligned, **options)

    def _first(self) -> Comparison:
        runs, self._aligned = self._runs("to compare the two"), False
        result = self._compare(runs)
        if result.suggests_align or _may_be_renamed(result):
            self._programs[0].logbook.say("Their names or layouts differ. Pairing them by value")
            aligned = compare(*runs, ignore=self._ignore, align=True)
            unplaced = result.culprit is None or result.culprit.cause in ("structure", "parameter")
            decides = aligned.exit_status == 0 or (aligned.verdict == "different" and unplaced)
            if result.suggests_align or decides:
                result, self._aligned = aligned, True
        if not any(_ends_a_step(run) for run in runs):
            self._remarks.append(
                "Neither command ended a step, so all its work counts as step 0. "
                "An optimizer's step or samerun.step() ends one."
            )
        return result

    def _repeats(self, result: Comparison) -> bool:
        """Run the reference again. The run that its lines will need serves for this too."""
        reference = self._programs[0]
        first = reference.run("", stop_after=self._steps)
        closer = self._closer(result)
        closer.pop("candidate_ops", None)
        why = "to see whether it repeats itself" + " and to find the line" * ("ops" in closer)
        against = partial(compare, first, ignore=self._ignore)
        found = against(reference.run(why, again="ops" not in closer, **closer))
        if _moved(found) and "ops" in closer:
            why = "to see whether recording operations has moved it"
            found = against(reference.run(why, again=True, stop_after=closer["stop_after"]))
            if not _moved(found):
                self._remarks.append(
                    "Recording operations changed some bits of the reference. The verdict comes "
                    "from the runs without them."
                )
        if found.verdict == "close":
            self._remarks.append("Two runs of the reference differ, but only by rounding.")
        return found.verdict != "different"

    def _hold_still(self, result: Comparison) -> Comparison:
        """Find out why the reference differs from itself, and compare the two without that."""
        reference = self._programs[0]
        logbook, steps = reference.logbook, self._closer(result)["stop_after"]
        logbook.say("The reference differs from itself. Finding out why")

        def record(path: Path, variables: Any) -> Path:
            reference.record("to find its cause", path, variables, stop_after=steps, level="digest")
            return path

        causes = confirmed_causes(record, self._ignore, logbook.say)
        self._causes = tuple(CAUSES[name] for name in causes or ())
        self._remarks += [NO_CAUSE[causes is None]] * (not causes)
        if causes is None:
            return result
        logbook.held = held_still()
        self._remarks.append(
            "The two were compared with fixed seeds, a fixed hash order and one thread."
        )
        return self._first()

    def _settled(self, result: Comparison) -> Comparison:
        """Give an inconclusive comparison the tensors, and then the noise, that it lacks."""
        if result.verdict != "inconclusive" or result.cut_short:
            return result
        options = {}
        unsure = next((found for found in result.findings if found.status == "unchecked"), None)
        if unsure is not None and unsure.estimated:
            options = {"steps": f"0:{unsure.step + 2}"}
            result = self._compare(self._runs("since digests cannot decide", **options))
        return self._with_noise(result, **options) if result.horizon else result

    def _with_noise(self, result: Comparison, **options: Any) -> Comparison:
        if "reference" in result.not_torch:
            self._remarks.append("Noise can be measured in torch models only.")
            return result
        runs, noise = self._runs("", **options), []
        options = {"stop_after": self._steps, **self._mode, **options}
        for seed in range(1, _NOISE_RUNS + 1):
            why = "to measure how far rounding moves it"
            noise.append(self._programs[0].run(why, dither=seed, **options))
            try:
                result = self._compare(runs, noise=noise)
            except UsageError:
                self._remarks.append("One rounding of noise changes the reference beyond compare.")
                break
            if result.verdict != "inconclusive":
                break
        return result

    def _widened(self, result: Comparison) -> Comparison:
        """Half precision hides small faults and blurs lines, so look in float32 too."""
        if result.verdict == "identical" or not any(map(_is_half, self._runs(""))):
            return result
        if result.not_torch:
            self._remarks.append(
                "Only torch models can be widened. To find smaller faults, run both in float32."
            )
            return result
        differs = result.verdict == "different"
        options = self._closer(result) if differs else {}
        try:
            wide = self._compare(self._runs("where rounding hides less", widen=True, **options))
        except CommandError as error:
            self._remarks.append(f"It could not be compared in float32: {error.message}.")
            return result
        if _shows_the_fault(wide, result):
            self._mode = {**self._mode, "widen": True}
            self._remarks.append(
                f"This is the comparison in float32. As they are, the runs are {result.verdict}."
            )
            return wide
        if not differs:
            agreed = wide.verdict in ("identical", "close")
            self._remarks += [f"In float32 the two are {wide.verdict}."] * agreed
            return result
        if result.culprit and result.culprit.finding.excess and not result.noise:
            result = self._with_noise(result)
        if result.verdict == "different":
            self._remarks.append("This difference shows in half precision only, not in float32.")
            return result
        return self._widened(result)

    def _against_eager(self, result: Comparison) -> Comparison:
        """Tell a fault in code that is compiled from a fault of the compiler."""
        if result.verdict != "different" or not (sides := compiled_in(result)):
            return result
        steps, why = self._closer(result)["stop_after"], "to see inside the compiled code"
        runs = self._runs("")
        eager = [
            program.run(why, stop_after=steps, eager=True) if {side, "both"} & sides else run
            for side, program, run in zip(
                ("reference", "candidate"), self._programs, runs, strict=True
            )
        ]
        if (uncompiled := self._compare(eager)).verdict == "different":
            self._mode = {"eager": True}
            return uncompiled
        for program, run, plain in reversed(list(zip(self._programs, runs, eager, strict=True))):
            own = compare(plain, run, ignore=self._ignore)
            if own.culprit is not None and own.verdict == "different":
                self._remarks.append(
                    f"Run eagerly, the two do not differ. {program.name} is compiled."
                )
                return self._narrowed(program, plain, own, steps)
        return result

    def _narrowed(self, program: Program, eager: Run, found: Comparison, steps: int) -> Comparison:
        """Compile the culprit's children one by one, and go down while one of them shows it."""
        assert found.culprit is not None
        culprit, tried = found.culprit, set[str]()
        while (parent := _parent_of_calls(culprit, eager)) and parent not in tried:
            tried.add(parent)
            why = "to find the smallest that shows it"
            try:
                run = program.run(why, stop_after=steps, eager=True, compile_inside=parent)
            except CommandError as error:
                self._remarks.append(f"Its modules cannot be compiled alone: {error.message}.")
                break
            inner = compare(eager, run, ignore=self._ignore)
            if inner.culprit is None or inner.culprit.cause not in ("forward", "backward"):
                break
            found, culprit = inner, inner.culprit
        return replace(found, culprit=replace(culprit, reason="compiler"))

    def _closer(self, result: Comparison) -> dict[str, Any]:
        """Return the options that record where the runs part, and little else."""
        culprit = result.culprit
        found = culprit.finding if culprit else result.first
        if found is None or self._aligned:
            options: dict[str, Any] = {"stop_after": self._steps}
        else:
            options = {"stop_after": max(1, min(found.step - result.start + 1, self._steps))}
        if (
            culprit is None
            or result.not_torch
            or culprit.cause == "structure"
            or culprit.reason in ("settings", "state", "tie")
        ):
            return options
        in_module = culprit.cause in ("forward", "backward") and culprit.reason != "loss"
        options["ops"] = glob.escape(_full_name(culprit)) if in_module else SCRIPT
        if self._aligned and in_module and culprit.candidate_module is not None:
            options["candidate_ops"] = glob.escape(culprit.candidate_module or culprit.model)
        elif not self._aligned:
            step = culprit.finding.step
            options["steps"] = f"{step if in_module else max(step - 1, 0)}:{step + 1}"
        return options

    def _with_lines(self, result: Comparison) -> Comparison:
        culprit, options = result.culprit, self._closer(result)
        if culprit is not None and result.not_torch:
            self._remarks.append("Lines are named only where both programs use torch alone.")
        if culprit is None or culprit.lines or "ops" not in options:
            return result
        runs = self._runs("to find the line", **options)
        closer = self._compare(runs)
        seen = closer.culprit
        if not self._mode and _moved(
            own := compare(self._runs("")[1], runs[1], ignore=self._ignore)
        ):
            self._remarks.append(
                "The candidate did not repeat itself bit for bit when its operations were "
                f"recorded: its two runs are {own.verdict}."
            )
        if (
            seen
            and (_full_name(seen), seen.cause) == (_full_name(culprit), culprit.cause)
            and seen.lines
        ):
            if culprit.finding.estimated:
                return closer
            culprit = replace(culprit, lines=seen.lines, divergence=seen.divergence)
            return replace(result, culprit=culprit, setup=closer.setup)
        self._remarks.append(
            "No recorded torch operation leads to the difference, so no line is named."
        )
        return result


def _full_name(culprit: Culprit) -> str:
    return ".".join(filter(None, (culprit.model, culprit.module)))


def _may_be_renamed(result: Comparison) -> bool:
    """A refactor that renames, adds or inlines one module leaves a few entries without a pair."""
    lone = (found for found in result.findings if found.status in ("missing", "extra"))
    permuted = result.culprit is not None and result.culprit.reason == "permuted"
    return permuted or any(found.model and found.reason != "no_step" for found in lone)


def _moved(comparison: Comparison) -> bool:
    return any(
        found.reason != "cut_short" for found in comparison.findings if found.reason != "gap"
    )


def _first_step(run: Run) -> list[Any]:
    return next((step.entries for _, _, step in run.iter_steps() if step.entries), [])


def _ends_a_step(run: Run) -> bool:
    several = any(len(steps) > 1 for steps in run.steps.values())
    stopped = run.coverage is not None and run.coverage.stopped_at is not None
    return several or stopped or any(entry.kind == "update" for entry in run.training)


def _is_half(run: Run) -> bool:
    return any(_HALF & {e.dtype, e.precision, e.computed_in} for e in _first_step(run))


def _parent_of_calls(culprit: Culprit, eager: Run) -> str | None:
    """Return what is to be opened next: the culprit if it calls modules, or else the script if the
    culprit is none of the eager run's modules, but a compiled function or a loss."""
    own = [entry for entry in _first_step(eager) if entry.model == culprit.model]
    if not own or culprit.cause not in ("forward", "backward") or culprit.reason == "loss":
        return SCRIPT
    return _full_name(culprit) if any(e.caller == culprit.module for e in own) else None


def _shows_the_fault(wide: Comparison, plain: Comparison) -> bool:
    """Whether the runs differ in float32, at or before the place where the plain ones do."""
    lead = wide.culprit.finding if wide.culprit else wide.first
    if wide.verdict != "different" or lead is None:
        return False
    if wide.culprit and wide.culprit.cause in ("input", "parameter") and lead.rel_l2 is not None:
        # What one side read from a half-precision file was rounded before it could be widened.
        return lead.rel_l2 > 0.5 ** (mantissa_bits("bfloat16") or 0)
    if plain.culprit is None:
        return True
    blamed = plain.culprit.finding
    same_place = (
        (f.step, f.kind, f.model, f.name) == (blamed.step, blamed.kind, blamed.model, blamed.name)
        for f in wide.findings
        if f.status != "close"
    )
    return any(same_place)
