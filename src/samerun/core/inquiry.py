"""What `explain` ran to reach its answer."""

from msgspec import Struct


class Experiment(Struct, frozen=True):
    """One run of one side's command: how it was recorded, why, and how long it took."""

    side: str
    how: str
    why: str
    seconds: float


class Inquiry(Struct, frozen=True):
    """The experiments behind a comparison, and what they showed beside it."""

    names: tuple[str, str] = ("reference", "candidate")
    """What the report calls the two sides."""
    experiments: tuple[Experiment, ...] = ()
    reference_differs_from_itself: bool = False
    remarks: tuple[str, ...] = ()
    commit_subject: str = ""
