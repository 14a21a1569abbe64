"""What the watchers of several frameworks need."""

import functools
import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from samerun.core.errors import UsageError
from samerun.core.protocols import Sink, WatchOptions


def join(*parts: str) -> str:
    """Join the parts of a path. The root's is empty."""
    return ".".join(filter(None, parts))


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer`, or lies inside it."""
    return not outer or path == outer or path.startswith(f"{outer}.")


def model_name(sink: Sink, asked: str | None, own: Container[str]) -> str:
    """Return the name for a new model: `asked`, or the first of `model`, `model_1`... that is free.
    `own` holds the names that this watcher has given."""
    if asked in own:
        raise UsageError(f"another watched model is already named {asked!r}")
    numbered = (f"model_{number}" if number else "model" for number in count())
    name = asked or next(n for n in numbered if n not in own and n not in sink.model_names)
    sink.model_names.add(name)
    return name


def named_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Name the arguments of a method's call, without `self`. Those of `*args` get numbers."""
    names = _positional_names(function)[1:]
    return {
        **{names[at] if at < len(names) else str(at): value for at, value in enumerate(args)},
        **kwargs,
    }


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a class or a module. If someone has wrapped the replacement in turn
    meanwhile, it stays, and must then only pass calls on."""
    own = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            delattr(owner, name) if own is None else setattr(owner, name, own)


def guarded(sink: Sink, action: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the watcher's own work, so that its failure is a hole in the step and not the user's."""

    @functools.wraps(action)
    def attempt(*arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            sink.fault(error)
            return None

    return attempt


def refuse_replay(options: WatchOptions) -> None:
    """Raise if the recording is a replay."""
    if options.replay is not None:
        raise UsageError("a replay overwrites the boundaries of torch models only")


def list_ignored_options(sink: Sink, options: WatchOptions, name: str) -> None:
    """Say which options of the recording did nothing for this model."""
    sink.not_torch(name)
    for option in ("replay", "dither", "ops", "widen"):
        if getattr(options, option, None) not in (None, (), False):
            sink.not_covered(f"--{option} acts on torch models only, and so not on {name}.")
