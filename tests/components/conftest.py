import importlib
import sys

import pytest


@pytest.fixture
def modules(script, tmp_path, monkeypatch):
    """Write modules into the test's folder, and return the first, imported."""
    before = set(sys.modules)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source, name="user", **others):
        for module, text in {name: source, **others}.items():
            script(text, module.replace("__", "/") + ".py")
            sys.modules.pop(module, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ("user", "helpers", "pkg"):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / "cache"))
