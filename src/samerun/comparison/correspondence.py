"""What a comparison with `align` has paired, and how."""

from msgspec import Struct


class Paired(Struct, frozen=True):
    """A tensor or a weight of the reference, and those of the candidate that hold it. `how` is
    empty if they lie alike."""

    reference: str
    candidate: tuple[str, ...]
    how: str = ""


class Correspondence(Struct, frozen=True):
    """How two runs that are not twins were laid side by side.

    Attributes:
        rows: Sentences on how the runs' steps, samples and tokens meet.
        tensors, weights: What was paired.
        modules: For each module of the reference, the candidate's that gives its output, if any.
        candidate_modules: The candidate's modules, in the order of their calls.
        doubts: Sentences on what had to pair for a pass, and did not.
        by_content: False if the runs turned out to be twins.
    """

    rows: tuple[str, ...] = ()
    tensors: tuple[Paired, ...] = ()
    weights: tuple[Paired, ...] = ()
    modules: dict[str, str | None] = {}
    candidate_modules: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    by_content: bool = True
