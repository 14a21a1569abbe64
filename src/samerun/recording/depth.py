"""`depth=`: a module at the limit stands for all the modules inside it."""

from samerun.core.entry import WEIGHT_KINDS, depth_of
from samerun.core.protocols import Site

_OF_WEIGHTS = WEIGHT_KINDS | {"settings", "optimizer_state"}


class DepthLimit:
    """Places the entries of any framework's watcher."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._types: dict[tuple[str | None, str], str | None] = {}
        """The class of each module whose calls are recorded."""

    def place(self, kind: str, site: Site) -> Site | None:
        """Return the site that an entry is recorded at, or None for a call that is too deep.

        A call that the program itself makes is kept at any depth, since nothing else shows it.
        Weights are all kept, and belong to the innermost recorded module around them.
        """
        if (path := site.module) is None:
            return site
        if kind not in _OF_WEIGHTS:
            if site.caller is not None and depth_of(path) > self._depth:
                return None
            self._types[site.model, path] = site.module_type
            return site
        while depth_of(path) > self._depth and (site.model, path) not in self._types:
            path = path.rpartition(".")[0]
        if path == site.module:
            return site
        return site._replace(module=path, module_type=self._types.get((site.model, path)))
