"""Remembering how objects were constructed."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar, overload

from samerun.core.errors import UsageError
from samerun.setup import registry
from samerun.setup.describe import fe_summary
from samerun.setup.graph import Built, Node
from samerun.setup.introspection import qualified
from samerun.setup.reader import SHOWN, Reader

C = TypeVar("C", bound=type)
Names = str | Iterable[str]

_LISTS = "__samerun_lists__"
_NUMBERS = frozenset({int, float, bool, type(None)})
_SHORT_TEXT = 256
_wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


@overload
def traceable(cls: C, /, *, whitelist: Names = (), blacklist: Names = ()) -> C: ...
@overload
def traceable(whitelist: Names = (), blacklist: Names = ()) -> Callable[[C], C]: ...
def traceable(cls: Any = None, /, blacklist: Names = (), *, whitelist: Names = ()) -> Any:
    """Make a class and its subclasses remember the arguments that each object was built with.

    `describe` and recordings then show those arguments, and a `Checkpoint` can save the object's
    attributes. Use it as `@traceable`, `@traceable(...)` or `traceable(TheirClass)`.

    Args:
        cls: The class. It is changed in place, and returned. Names in its place are the whitelist.
        whitelist: The names of the only attributes that a checkpoint keeps.
        blacklist: The names of attributes that a checkpoint leaves out. Give at most one list.

    Example:
        >>> @samerun.traceable
        ... class Augment:
        ...     def __init__(self, strength, flip=True):
        ...         self.scale = 2 * strength
        >>> samerun.describe(Augment(0.5))["Augment"].arguments
        {'strength': 0.5, 'flip': True}
    """
    if isinstance(cls, str | tuple | list) and not whitelist:  # FastEstimator's order
        cls, whitelist = None, cls
    lists = tuple(
        (names,) if isinstance(names, str) else tuple(names) for names in (whitelist, blacklist)
    )
    if all(lists):
        raise UsageError("give traceable a whitelist or a blacklist, not both")
    if cls is None:
        return partial(traceable, whitelist=lists[0], blacklist=lists[1])
    if not isinstance(cls, type):
        raise UsageError(f"traceable takes a class, not a {type(cls).__name__}")
    inherited = is_traceable(cls)
    try:
        setattr(cls, _LISTS, lists)
    except TypeError as error:
        raise UsageError(
            f"{qualified(cls)} cannot be changed; make a subclass traceable"
        ) from error
    if not inherited:
        _equip(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):  # its fields are its arguments
        return cls
    # A dataclass decorator that comes after this one would leave an __init__ of ours in place.
    if "__init__" in vars(cls) or not (
        vars(cls).get("__annotations__") and _may_become_dataclass(cls)
    ):
        _wrap_init(cls)
    return cls


def is_traceable(cls: type) -> bool:
    """Whether `cls` or a parent was made traceable."""
    return hasattr(cls, _LISTS)


def attribute_lists(cls: type) -> tuple[set[str], set[str]]:
    """Return the whitelist and the blacklist of a class, each joined with its parents'."""
    lists = [vars(base)[_LISTS] for base in cls.__mro__ if _LISTS in vars(base)]
    return {n for white, _ in lists for n in white}, {n for _, black in lists for n in black}


def _may_become_dataclass(cls: Any) -> bool:
    return not issubclass(cls, tuple) and (
        cls.__init__ is object.__init__ or dataclasses.is_dataclass(cls)
    )


def _following(cls: type, actual: type, name: str, ours: object) -> Any:
    """Return what `super()` finds in `ours`, a method of `cls` or of a decorator's copy of it."""
    owner = next((base for base in actual.__mro__ if vars(base).get(name) is ours), cls)
    return getattr(super(owner, actual), name)


def _equip(cls: Any) -> None:
    plain_reduce, own_hook = cls.__reduce_ex__, vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: Any, /, **options: Any) -> None:
        hook = (
            own_hook.__get__(None, subclass)
            if own_hook
            else _following(cls, subclass, "__init_subclass__", our_hook)
        )
        hook(**options)
        if "__init__" in vars(subclass):
            _wrap_init(subclass)

    @functools.wraps(plain_reduce)
    def __reduce_ex__(self: object, protocol: int) -> Any:
        reduced, built = plain_reduce(self, protocol), registry.built(self)
        if built is None or isinstance(reduced, str):
            return reduced
        return (_rebuild, (reduced[0], reduced[1], _Carried(built)), *reduced[2:])

    cls.__init_subclass__ = our_hook = classmethod(__init_subclass__)
    cls.__reduce_ex__ = __reduce_ex__
    if not hasattr(cls, "fe_summary"):
        cls.fe_summary = fe_summary
    if not cls.__weakrefoffset__:  # with __slots__, nothing else would tell of an object's end
        plain_del, forget = getattr(cls, "__del__", None), registry.constructions.pop

        def __del__(self: object) -> None:
            forget(id(self), None)
            if plain_del is not None:
                plain_del(self)

        cls.__del__ = __del__


def _wrap_init(cls: Any) -> None:
    init = cls.__init__
    if init in _wrappers:
        return
    call = (
        init
        if init is not object.__init__ or cls.__new__ is object.__new__
        else lambda *_, **__: None
    )
    constructions, listeners, ref = registry.constructions, registry.listeners, weakref.ref
    forget, numbers = constructions.pop, _NUMBERS

    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        key = id(self)
        if key not in constructions:
            kept_args, kept_kwargs = args, kwargs
            # Written out, since a call for each argument would double a small object's cost.
            for item in args:
                if type(item) not in numbers and (type(item) is not str or len(item) > _SHORT_TEXT):
                    kept_args = tuple(map(_keep, args))
                    break
            for name in kwargs:
                if type(item := kwargs[name]) not in numbers:
                    kept_kwargs = {**kept_kwargs, name: _keep(item)}
            kind = type(self)
            weak = ref(self, partial(forget, key)) if kind.__weakrefoffset__ else None
            constructions[key] = fields = (weak, kind, init, kept_args, kept_kwargs)
            if listeners:
                listeners[-1](Built(*fields))
        call(self, *args, **kwargs)

    @functools.wraps(init)
    def stand_in(self: Any, /, *args: Any, **kwargs: Any) -> None:
        # The class had no constructor, so under multiple inheritance a sibling's may be next.
        following = _following(cls, type(self), "__init__", stand_in)
        (__init__ if following is init else following)(self, *args, **kwargs)

    cls.__init__ = __init__ if "__init__" in vars(cls) else stand_in
    _wrappers.add(cls.__init__)


def _keep(value: Any) -> Any:
    """Return an argument as it is now, in a form that holds on to nothing large."""
    kind = type(value)
    if kind in _NUMBERS or (kind is str and len(value) <= _SHORT_TEXT):
        return value
    if (
        (kind is list or kind is tuple)
        and len(value) <= SHOWN
        and _NUMBERS.issuperset(map(type, value))
    ):
        return value[:]
    return Reader(live=False).read(value)


class _Carried:
    """Takes an object's construction along into a copy or a pickle."""

    def __init__(self, built: Built) -> None:
        self.built = built

    def __deepcopy__(self, memo: object) -> _Carried:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # As a description, since the arguments themselves may be lambdas or locks.
        node = detached(Reader().resolve(self.built._replace(object=None)))
        return _Carried, (Built(None, object, None, (), node.arguments),)


def detached(value: Any, done: dict[int, Node] | None = None) -> Any:
    """Return a description that refers to no class or live object, and so can be pickled."""
    done = {} if done is None else done
    if isinstance(value, Node | Built):
        key = id(value.kwargs if isinstance(value, Built) else value)
        if key not in done:
            node = (
                Reader().resolve(value._replace(object=None)) if isinstance(value, Built) else value
            )
            done[key], done[-id(node)] = dataclasses.replace(node, built=None), node
            done[key].arguments = detached(node.arguments, done)
            done[key].attributes = detached(node.attributes, done)
        return done[key]
    if isinstance(value, dict):
        return {name: detached(item, done) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(detached(item, done) for item in value)
    return value


def _rebuild(make: Callable[..., Any], arguments: tuple[Any, ...], carried: _Carried) -> Any:
    """Pickles name this function, so it must stay where it is."""
    value, built = make(*arguments), carried.built
    key, kind = id(value), type(value)
    weak = (
        weakref.ref(value, partial(registry.constructions.pop, key))
        if kind.__weakrefoffset__
        else None
    )
    registry.constructions[key] = (weak, kind, built.init, built.args, dict(built.kwargs))
    return value
