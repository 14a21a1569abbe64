"""A component computes what its function does, or is refused when it is built."""

import pytest

from samerun import BuildError, component


def test_globals_is_refused(modules):
    user = modules("""
        def double(x): return 2 * x
        def f() -> int: return globals().get("double", abs)(1)
    """)

    with pytest.raises(BuildError, match=r"user\.py:\d: globals"):
        component(user.f).build()
