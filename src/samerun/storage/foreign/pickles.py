"""Reading a pickle as data. Nothing that it names is imported, looked up or called.

A pickle is a program for a stack machine. The machine here notes each call that the program asks
for as an `Instance`, and makes none. It hashes no key, and leaves long byte strings in the file.
"""

import io
import pickletools
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from dataclasses import dataclass, field
from typing import Any

from samerun.core.dtypes import Array

MAX_OPCODES = 20_000_000
MAX_VALUES = 1_000_000
"""How many values a file may hold, and so how many items one of its containers may."""
_MAX_LINE_BYTES = 2**26
_COPIED_BYTES = 256

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class LimitError(ValueError):
    """A file is past a stated limit. The message goes on from the file's name."""


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function, by its import path."""

    path: str


class Pairs(list[Any]):
    """A dict, as its keys and values in turn."""


class Members(list[Any]):
    """A set."""


@dataclass(slots=True, eq=False, repr=False)
class Span:
    """A long string that stays in the file. With `text` it is UTF-8, and otherwise bytes."""

    data: Array
    text: bool


@dataclass(slots=True, eq=False, repr=False)
class Persistent:
    """A reference to something beside the pickle, such as a tensor's storage."""

    key: Any


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """What `maker(*args, **kwargs)` would return, with what the pickle then puts into it."""

    maker: Any
    args: tuple[Any, ...] = ()
    kwargs: Any = None
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: Pairs = field(default_factory=Pairs)

    @property
    def path(self) -> str:
        """The import path of the maker, if it has one."""
        return self.maker.path if isinstance(self.maker, Name) else ""


class _Window(io.RawIOBase):
    def __init__(self, content: Array) -> None:
        self._content, self._at = content.data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := (0, self._at, len(self._content))[whence] + offset) < 0:
            raise OSError("a position lies before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        piece = self._content[self._at : self._at + len(buffer)]
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)


def as_stream(content: Array) -> io.BufferedReader:
    """Return an array of bytes as a file, without copying it."""
    return io.BufferedReader(_Window(content))


def fields(value: Any) -> dict[str, Any]:
    """Return a dict's items that have string keys, or an object's attributes."""
    state = value.state if isinstance(value, Instance) else value
    # An object with slots has two dicts.
    parts = state if type(state) is tuple and len(state) == 2 else (state,)
    return {
        key: item
        for part in parts
        if isinstance(part, Pairs)
        for key, item in zip(part[::2], part[1::2], strict=True)
        if isinstance(key, str)
    }


def read_pickle(content: Array, start: int = 0) -> tuple[Any, int]:
    """Return the value of the pickle at `start`, and where it ends.

    Raises `LimitError` past a limit, and `ValueError` if it is damaged.
    """
    stream, machine = as_stream(content), _Machine()
    stream.seek(start)
    for _ in range(MAX_OPCODES):
        if (opcode := _OPCODES.get(code := stream.read(1))) is None:
            raise ValueError(f"{code!r} is no pickle opcode" if code else "the pickle has no end")
        argument = opcode.arg and _argument(opcode.arg, stream, content)
        try:
            if opcode.name == "STOP":
                return machine.stack.pop(), stream.tell()
            machine.run(opcode, argument)
        except (IndexError, KeyError) as error:
            raise ValueError(f"the pickle's {opcode.name} has nothing to work on") from error
    raise LimitError(f"holds a pickle of more than {MAX_OPCODES:,} opcodes")


def _argument(kind: Any, stream: io.BufferedReader, content: Array) -> Any:
    if kind.n >= 0:
        return kind.reader(stream)
    if kind.n == pickletools.UP_TO_NEWLINE:
        line = stream.readline(_MAX_LINE_BYTES)
        if kind.name == "stringnl_noescape_pair":
            return line.decode()[:-1], stream.readline(_MAX_LINE_BYTES).decode()[:-1]
        if kind.name == "stringnl":  # Python 2's bytes
            return line.strip()[1:-1].decode("unicode_escape")
        return kind.reader(io.BytesIO(line))
    length = int.from_bytes(stream.read(_LENGTH_BYTES[kind.n]), "little")
    if (start := stream.tell()) + length > content.size:
        raise ValueError(f"the pickle claims a string of {length:,} bytes, past its end")
    text = kind.name.startswith("unicode")
    if kind.name.startswith("long"):
        return int.from_bytes(stream.read(length), "little", signed=True)
    if length > _COPIED_BYTES:
        stream.seek(length, io.SEEK_CUR)
        return Span(content[start : start + length], text)
    data = stream.read(length)
    if kind.name.startswith("string"):
        return data.decode("latin-1")
    return data.decode(errors="surrogatepass") if text else data


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self, opcode: Any, argument: Any) -> None:
        name, stack = opcode.name, self.stack
        if name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument & 0xFFFFFFFF] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marked.append(stack)
            self.stack = []
        elif name in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"):
            items = self._to_mark() if name[-1] == "S" else self._top(1 + (name == "SETITEM"))
            _add(self.stack[-1], items, pairs=name[0] == "S")
        elif name == "BUILD":
            state, target = stack.pop(), stack[-1]
            if not isinstance(target, Instance):
                raise ValueError("the pickle gives a state to something that is no object")
            target.state = state if target.state is None else [target.state, state]
        elif name == "POP" and stack:
            stack.pop()
        elif name in ("POP", "POP_MARK"):
            self._to_mark()
        elif name not in ("PROTO", "FRAME", "READONLY_BUFFER"):
            value = self._value(name, argument)
            self.stack.append(value)
        if len(stack) > 2 * MAX_VALUES or len(self._marked) > MAX_VALUES:
            raise LimitError(f"holds more than {MAX_VALUES:,} values")

    def _value(self, name: str, argument: Any) -> Any:
        match name:
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._top(int(name[-1])))
            case "TUPLE":
                return tuple(self._to_mark())
            case "REDUCE" | "NEWOBJ":
                return _call(*self._top(2))
            case "NEWOBJ_EX":
                return _call(*self._top(3))
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "PERSID":
                return Persistent(argument)
            case "EMPTY_LIST" | "LIST":
                return self._to_mark() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return _add(Pairs(), self._to_mark() if name == "DICT" else [], pairs=True)
            case "EMPTY_SET" | "FROZENSET":
                return Members(self._to_mark() if name == "FROZENSET" else ())
            case "GLOBAL":
                return _name(*argument)
            case "STACK_GLOBAL":
                return _name(*self._top(2))
            case "INST":
                return _call(_name(*argument), tuple(self._to_mark()))
            case "OBJ":
                items = self._to_mark()
                return _call(items[0], tuple(items[1:]))
            case "EXT1" | "EXT2" | "EXT4":
                return Name(f"extension {argument}")
            case "DUP":
                return self.stack[-1]
            case "NEXT_BUFFER":
                raise ValueError("the pickle's buffers were saved apart from it")
        return _CONSTANTS.get(name, argument)

    def _top(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items


def _add(target: Any, items: list[Any], *, pairs: bool) -> Any:
    if isinstance(target, Instance):
        target = target.pairs if pairs else target.items
    if not isinstance(target, list) or isinstance(target, Pairs) != pairs or len(items) % 2 * pairs:
        raise ValueError("the pickle adds items to something that cannot take them")
    target += items
    if len(target) > MAX_VALUES * (1 + pairs):
        raise LimitError(f"holds more than {MAX_VALUES:,} values")
    return target


def _name(module: Any, name: Any) -> Name:
    """Spell a name in one way, whichever protocol, Python or NumPy wrote it."""
    if not (isinstance(module, str) and isinstance(name, str)) or len(module + name) > 1000:
        raise ValueError("the pickle has a name that is no import path")
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    module = module.replace("numpy._core", "numpy.core").replace("pathlib._local", "pathlib")
    return Name(f"{module}.{name}")


def _call(maker: Any, args: Any, kwargs: Any = None) -> Any:
    """Note a call. The helpers through which older protocols make objects are seen through."""
    if type(args) is not tuple:
        raise ValueError("the pickle has a call without arguments")
    match maker, args:
        case Name("samerun.setup.traceable._rebuild"), (Name() as inner, tuple() as given, _):
            maker, args = inner, given
    match maker, args:
        case Name("builtins.getattr"), (Name(path), str(attribute)):
            return _name(path, attribute)
        case Name("copyreg.__newobj__"), (cls, *_) if len(args) < 100:
            maker, args = cls, args[1:]
        case Name("copyreg._reconstructor"), (cls, _, value):
            maker, args = cls, () if value is None else (value,)
    return Instance(maker, args, kwargs or None)
