"""Which `Watcher` serves a model. No framework is imported before the user has imported it."""

from samerun.core.plugins import libraries, loaded_plugins, plugin
from samerun.core.protocols import Watcher


def frameworks() -> list[str]:
    """Return the import names of the frameworks that have a watcher."""
    return [name for name in libraries(__package__) if name != "registry" and name[0] != "_"]


def watcher_named(framework: str) -> type[Watcher]:
    """Return a framework's watcher."""
    kind: type[Watcher] = plugin(__package__, framework, "watcher", "WATCHER")
    return kind


def watcher_for(model: object) -> type[Watcher] | None:
    """Return the watcher that recognises `model`, if one does."""
    kinds = loaded_plugins(__package__, "watcher", "WATCHER")
    return next((kind for kind in kinds if kind.recognises(model)), None)
