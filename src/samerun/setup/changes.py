"""The differences between two setups, likeliest cause first."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from samerun.core.description import ENVIRONMENT, Setup, Table, link_target

ABSENT = "<absent>"
NOT_RESTORED = "not restored by the checkpoint"

_OUTPUT_NAME = re.compile(
    r"(?i)(^|[._-])(run[_-]?(name|id)|pid|port|(ckpt|checkpoint)[_-]?(dir|directory|folder)"
    r"|(out|output|log|logging|save|run|results?|cache|te?mp|work|default_root)"
    r"[_-]?(dir|directory|folder|path|file))$|argv\.-*(o|out|output)$"
)
_MOMENT = re.compile(
    r"0x[0-9a-f]{8,}|\b20\d\d[-_/]?[01]\d[-_/]?[0-3]\d([T "
    r"_/-]?[0-2]\d[-:_.]?\d\d([-:_.]?\d\d(\.\d+)?)?)"
    r"|(?<!\d)1[6-9]\d{8}(\.\d+)?(?!\d)|(?<=/)tmp\w{8}\b"
)
_CONSEQUENCES = ("hash", "indices", "length", "initial_lr", "base_lrs", "import_path", "inputs")
_OWN_PACKAGES = ("ml_dtypes", "msgspec", "safetensors", "samerun", "xxhash")
_PROGRESS = (
    "lr",
    "last_epoch",
    "best",
    "num_bad_epochs",
    "cooldown_counter",
    "T_cur",
    "T_i",
    "epoch",
    "next_iter_state",
)
_DTYPE = re.compile(r"(?:torch\.)?(b?float\d+\w*|u?int\d+)(\[.*)?")
_PRECISION = re.compile(r"(?i)autocast|tf32|precision|dtype")
_BACKGROUND = ("variables", "argv", "git", "os", "cpu_count")


class Change(msgspec.Struct, frozen=True):
    """One setting that differs between two runs. `Comparison.setup` lists them.

    Attributes:
        path: The object and its setting, joined by dots, such as `model.drop.p`.
        reference: The value in the reference run, or `"<absent>"`. For code, it is the source.
        candidate: The same for the candidate run.

    Example:
        >>> for path, rate in [("runs/a", 0.1), ("runs/b", 0.2)]:
        ...     with samerun.record(path) as run:
        ...         run.describe(config={"lr": rate})
        ...         samerun.log("loss", 1 - rate)
        >>> samerun.compare("runs/a", "runs/b").setup
        (Change(path='config.lr', reference=0.1, candidate=0.2),)
    """

    path: str
    reference: Any
    candidate: Any


class Focus(NamedTuple):
    """Where the tensors first differ, and the cause."""

    model: str
    module: str
    cause: str
    reason: str | None = None
    other_dtypes: bool = False
    """The two runs computed the tensor in different dtypes."""
    ran: frozenset[str] | None = None
    """The names of the functions that ran operations in the module, where those were recorded."""
    blamed: tuple[str, ...] = ()
    """The text of the candidate's likeliest lines."""
    arguments: tuple[str, str] | None = None
    """Those of the operation at which the runs part, as in `eps=1e-05`."""


class _Found(NamedTuple):
    change: Change
    owner: str
    """The path of the nearest module that holds the change, or else of its root."""
    kind: str
    function: str | None = None
    """For a change of code, the function's name."""


def changes(reference: Setup, candidate: Setup, focus: Focus | None = None) -> tuple[Change, ...]:
    """Compare two stored setups. Changes at or above the focus come first."""
    place = ".".join(filter(None, focus[:2])) if focus else None
    found = list(_Walk(reference, candidate).run(place))
    flips = {
        f.change.path: f.change.candidate for f in found if f.change.path.endswith(".training")
    }
    # `model.eval()` is one change, not one for each module.
    found = [
        f
        for f in found
        if f.change.path not in flips
        or flips.get(f"{f.owner.rpartition('.')[0]}.training") != f.change.candidate
    ]
    makers = {t.type.partition(".")[0] for t in candidate.tables if t.id == place}
    found.sort(
        key=lambda f: (
            _evidence(f, focus, place, makers) if focus and place else 0,
            _rank(f, place, focus.cause if focus else None),
        )
    )
    # One switch may show in every layer. The nearest stands for it, and the rest come later.
    first = {_repeated(f): f for f in reversed(found)}
    found.sort(key=lambda f: (_is_background(f), first[_repeated(f)] is not f))
    return tuple({f.change.path: f.change for f in found}.values())


def _is_background(found: _Found) -> bool:
    """Whether it is a change that two runs often have, and that seldom moves a number."""
    words = found.change.path.split(".")
    own = words[1:2] == ["packages"] and words[-1] in _OWN_PACKAGES
    return found.owner == ENVIRONMENT and len(words) > 1 and (own or words[1] in _BACKGROUND)


def _repeated(found: _Found) -> object:
    """Return what a change has in common with its copies in other modules."""
    path, *sides = msgspec.structs.astuple(found.change)
    if found.kind != "model":
        return path
    return _dtypes(found.change) or (path.rpartition(".")[2], repr(sides))


def _dtypes(change: Change) -> tuple[str, str] | None:
    """Return the two dtypes, where a change is one of dtype."""
    one, other = (_DTYPE.fullmatch(str(side)) for side in (change.reference, change.candidate))
    return (one[1], other[1]) if one and other and one[1] != other[1] else None


def _evidence(found: _Found, focus: Focus, place: str, makers: set[str]) -> int:
    """Rank a change by what is known to have happened in the culprit. 0 is no evidence."""
    change, words = found.change, found.change.path.split(".")
    near = f"{place}.".startswith(f"{found.owner}.")
    if found.function is not None and focus.blamed:
        if any(_holds_edit(change, text) for text in focus.blamed[:1]):
            return -4
    elif focus.arguments and near and _are_arguments(change, focus.arguments):
        return -4
    if focus.other_dtypes and (_dtypes(change) or _PRECISION.search(change.path)):
        return -3
    if focus.reason == "random" and {"seed", "seeds", "training"} & set(words):
        return -2 if found.owner == ENVIRONMENT or near else 0
    computes = focus.cause in ("forward", "backward", "structure")
    if computes and words[:2] == [ENVIRONMENT, "packages"] and words[-1] in makers:
        # torch's layers keep their meaning from release to release. Their settings come first.
        return -1 if words[-1] != "torch" or focus.blamed else 0
    idle = focus.ran is not None and found.function is not None and found.function not in focus.ran
    return int(idle and found.kind == "model" and computes)


def _holds_edit(change: Change, text: str) -> bool:
    return text in str(change.candidate) and text not in str(change.reference)


def _are_arguments(change: Change, arguments: tuple[str, str]) -> bool:
    """Whether a setting's two values are what the two runs gave one operator."""
    ours, theirs = ({item.partition("=")[2] for item in side.split(", ")} for side in arguments)
    return repr(change.reference) in ours - theirs and repr(change.candidate) in theirs - ours


def is_progress(path: str) -> bool:
    """Whether a setting moves as training goes on, so that a resumed run finds it elsewhere."""
    words = path.split(".")
    return (
        words[-1] in _PROGRESS
        or "seeds" in words
        or words[-2:] == ["torch", "seed"]
        or "inputs" in words
    )


def _rank(found: _Found, place: str | None, cause: str | None) -> tuple[int, bool, int]:
    path, owner = found.change.path, found.owner
    words = path.split(".")
    seed = "seed" in words or "seeds" in words
    distance = 0
    if words[-1] == "state" and found.change.candidate == NOT_RESTORED:
        tier = -1
    elif owner == ENVIRONMENT and len(words) > 1:
        tier = 7 if _is_background(found) else 0 if seed and cause in ("input", "parameter") else 4
        tier = 6 if tier == 4 and cause is None else tier
        # What the culprit's own code runs on comes before the settings of other modules.
        tier = 2 if tier == 4 and cause in ("forward", "backward") else tier
    elif (cause, found.kind) in (
        ("update", "optimizer"),
        ("update", "scheduler"),
        ("input", "data"),
    ):
        tier = 0
    elif place is not None and f"{place}.".startswith(f"{owner}."):
        tier, distance = 1, place.count(".") - owner.count(".")
    else:
        tier = 3 if place is not None and owner.startswith(f"{place}.") else 5
    consequence = any(word in _CONSEQUENCES for word in words[1:])
    # A schedule moves the optimizer's rate, and is the better answer when both changed.
    return tier, consequence, distance + (words[-1] == "lr")


class _Walk:
    """Follows two graphs side by side, so that ids need not match."""

    def __init__(self, reference: Setup, candidate: Setup) -> None:
        self._setups = reference, candidate
        self._tables = [{table.id: table for table in setup.tables} for setup in self._setups]
        self._seen: set[tuple[str, str]] = set()
        self._modules: deque[tuple[Table, Table, str, str, str]] = deque()
        self._others: deque[tuple[Table, Table, str, str, str]] = deque()

    def run(self, place: str | None) -> Iterator[_Found]:
        ours, theirs = self._tables
        roots = dict.fromkeys([*self._setups[0].roots, *self._setups[1].roots])
        self._seen |= {(root, root) for root in roots}
        # Start at the culprit, so that what many modules share is named by its path there.
        parts = place.split(".") if place else []
        chain = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
        for id in dict.fromkeys([*chain, *roots]):
            if id in ours and id in theirs:
                self._seen.add((id, id))
                self._modules.append((ours[id], theirs[id], id, id, ours[id].kind))
            elif id in roots and (id in ours or id in theirs):
                sides = [tables[id].name if id in tables else ABSENT for tables in self._tables]
                yield _Found(Change(id, *sides), id, (ours.get(id) or theirs[id]).kind)
        while queue := self._others or self._modules:
            yield from self._tables_differ(*queue.popleft())

    def _tables_differ(
        self, one: Table, other: Table, path: str, owner: str, kind: str
    ) -> Iterator[_Found]:
        if one.kind == other.kind == "function":
            yield from self._functions_differ(one, other, path, owner, kind)
            return
        ported = one.type.startswith("keras.") != other.type.startswith("keras.")
        renamed = ported or one.name != other.name
        if renamed:
            names = (one.type, other.type) if ported else (one.name, other.name)
            yield _Found(Change(path, *names), owner, kind)
        for ours, theirs in ((one.arguments, other.arguments), (one.attributes, other.attributes)):
            if renamed:  # another class has other code and settings, which say nothing new
                shared = (ours.keys() & theirs.keys()) - {"forward"}
                ours, theirs = (
                    {k: v for k, v in side.items() if k in shared} for side in (ours, theirs)
                )
            if path == ENVIRONMENT:
                ours, theirs = _comparable(ours, theirs), _comparable(theirs, ours)
            yield from self._values_differ(ours, theirs, path, owner, kind)

    def _functions_differ(
        self, one: Table, other: Table, path: str, owner: str, kind: str
    ) -> Iterator[_Found]:
        ours, theirs = dict(one.arguments), dict(other.arguments)
        sources = [side.pop("source", None) for side in (ours, theirs)]
        paths = [side.pop("import_path", None) for side in (ours, theirs)]
        codes = [side.pop("code", None) for side in (ours, theirs)]
        # The user's code is known by its hash, wherever it has moved.
        if codes[0] != codes[1] or (codes[0] is None and paths[0] != paths[1]):
            sides = [s or p or t.name for s, p, t in zip(sources, paths, (one, other), strict=True)]
            if sides[0] == sides[1]:
                sides = [f"{side}, code {code}" for side, code in zip(sides, codes, strict=True)]
            yield _Found(Change(path, *sides), owner, kind, other.name)
            # The edit may be harmless, while a helper or constant that it uses has changed.
            for part in ("globals", "closure"):
                used = [side.get(part) for side in (ours, theirs)]
                if isinstance(used[0], dict) and isinstance(used[1], dict):
                    for name in (name for name in used[0] if name in used[1]):
                        yield from self._values_differ(
                            used[0][name], used[1][name], f"{path}.{part}.{name}", owner, kind
                        )
        else:
            yield from self._values_differ(ours, theirs, path, owner, kind)

    def _values_differ(
        self, one: Any, other: Any, path: str, owner: str, kind: str
    ) -> Iterator[_Found]:
        first, second = (self._table(side, value) for side, value in enumerate((one, other)))
        if first and second:
            if (first.id, second.id) not in self._seen:
                self._seen.add((first.id, second.id))
                module = first.kind == kind == "model"
                kind = first.kind if first.kind in ("optimizer", "scheduler", "data") else kind
                queue = self._modules if module else self._others
                queue.append((first, second, path, path if module else owner, kind))
        elif isinstance(one, dict) and isinstance(other, dict) and not (first or second):
            for key in {**one, **other}:
                yield from self._values_differ(
                    one.get(key, ABSENT), other.get(key, ABSENT), f"{path}.{key}", owner, kind
                )
        elif (
            isinstance(one, list)
            and isinstance(other, list)
            and len(one) == len(other)
            and (len(one) > 4 or any(isinstance(item, dict | list) for item in one))
        ):
            for index, pair in enumerate(zip(one, other, strict=True)):
                yield from self._values_differ(pair[0], pair[1], f"{path}.{index}", owner, kind)
        elif not _alike(one, other, path):
            yield _Found(Change(path, self._shown(0, one), self._shown(1, other)), owner, kind)

    def _table(self, side: int, value: Any) -> Table | None:
        return self._tables[side].get(link_target(value) or "")

    def _shown(self, side: int, value: Any) -> Any:
        if table := self._table(side, value):
            return (
                table.arguments.get("source", table.name) if table.type == "lambda" else table.name
            )
        return [self._shown(side, item) for item in value] if isinstance(value, list) else value


def _alike(one: Any, other: Any, path: str) -> bool:
    """Whether two values are equal, but for timestamps, addresses and output folders."""
    if one == other and isinstance(one, bool) == isinstance(other, bool):
        return True
    if isinstance(one, str) and isinstance(other, str) and _OUTPUT_NAME.search(path):
        return True
    if re.search("(?i)seed|hash|indices|code", path.rpartition(".")[2]) or type(one) is not type(
        other
    ):
        return False
    if isinstance(one, int) and not re.search(
        "(?i)time|stamp|start|created|pid|port", path.rpartition(".")[2]
    ):
        return False
    if isinstance(one, float) and (one.is_integer() or abs(one) < 1e9):  # no clock gave this
        return False
    if isinstance(one, int) and _OUTPUT_NAME.search(path):
        return True
    return _MOMENT.sub("", str(one)) == _MOMENT.sub("", str(other))


def _comparable(environment: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Keep what both runs can tell of: a package that only one imported is no change of version."""
    kept = {name: value for name, value in environment.items() if name in other}
    for name in ("packages", "seeds"):
        if isinstance(kept.get(name), dict) and isinstance(other[name], dict):
            known = {key for key, value in other[name].items() if value is not None}
            kept[name] = {
                key: value
                for key, value in kept[name].items()
                if key in known and value is not None
            }
    for name in ("torch", "jax", "tensorflow", "keras"):  # an earlier samerun read fewer switches
        if isinstance(kept.get(name), dict) and isinstance(other[name], dict):
            kept[name] = {key: value for key, value in kept[name].items() if key in other[name]}
    if isinstance(kept.get("argv"), list):
        kept["argv"] = _options([str(word) for word in kept["argv"]])
    return kept


def _options(argv: list[str]) -> dict[str, Any]:
    """Name a command's words by their flags, so that an added flag shifts nothing."""
    options: dict[str, Any] = {}
    flag, position = None, 0
    for word in argv:
        name, equals, value = word.partition("=")
        if re.match(r"--?[A-Za-z]", word) or (equals and re.fullmatch(r"[\w.]+", name)):
            while name in options:
                name += "'"
            options[name], flag = value if equals else True, None if equals else name
        elif flag is not None:
            options[flag], flag = word, None
        else:
            options[str(position)], position = word, position + 1
    return options
