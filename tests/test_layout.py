import ast
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src" / "samerun"
LAYERS = [
    {"errors", "progress"},
    {"source", "frameworks"},
    {"store"},
    {"setup"},
    {"comparison"},
    {"recording"},
    {"report", "components", "state"},
    {"cli", "dumper", "testing"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
FRAMEWORKS = {"torch", "jax", "keras", "tensorflow", "pandas", "transformers"}


def imports():
    for path in SOURCE.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path, path.relative_to(SOURCE).parts[0], (prefix + alias.name).split(".")


def test_imports_run_one_way():
    upward = [
        (path.name, ".".join(parts))
        for path, own, parts in imports()
        if parts[0] == "samerun" and len(parts) > 1 and parts[1] not in (own, "__version__")
        if LEVEL[parts[1]] >= LEVEL[own]
    ]

    assert upward == []


def test_only_the_adapters_import_frameworks():
    assert {own for _, own, parts in imports() if parts[0] in FRAMEWORKS} == {"frameworks"}
