"""Whether the installed JAX has the internals that samerun reads values through."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module


@cache
def why_unsupported() -> str | None:
    """Return why models cannot be watched with this JAX, or None if they can."""
    try:
        import_module("samerun.adapters.jax.gradients")
    except (ImportError, AttributeError) as error:
        version = import_module("jax").__version__
        return f"jax {version} is not supported ({error}); samerun is tested with jax 0.10"
    return None


@contextmanager
def reporting_changed_bits(report: Callable[[str], None]) -> Iterator[None]:
    """Within this, `report` gets a sentence when reading values changes a function's results."""
    if why_unsupported():
        report("Watching may have changed some bits of jitted functions, by stopping fusion.")
        yield
        return
    from samerun.adapters.jax.execution import reporters

    reporters.append(report)
    try:
        yield
    finally:
        reporters.remove(report)
