"""What deciding gives: a pair with its finding."""

from typing import Any, Self

from msgspec import Struct, structs

from samerun.comparison.result import Finding
from samerun.core.entry import Entry


class Outcome(Struct, frozen=True, gc=False):
    """The fields of a `Pair`, and its finding, which is None if the entries are identical."""

    reference: Entry | None
    candidate: Entry | None
    entry: Entry
    position: int
    finding: Finding | None = None

    @property
    def status(self) -> str:
        """The finding's status, or `identical`."""
        return self.finding.status if self.finding else "identical"

    def revised(self, **changes: Any) -> Self:
        """Return this outcome with other values in its finding."""
        assert self.finding is not None
        return structs.replace(self, finding=structs.replace(self.finding, **changes))
