"""Reading the YAML that users write."""

from pathlib import Path
from typing import Any

import yaml

from samerun.core.errors import FormatError, MissingError
from samerun.core.text import plain

MAX_YAML_BYTES = 2**21
MAX_YAML_DEPTH = 40


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        keys = [key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            raise yaml.MarkedYAMLError(problem="a key appears twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> tuple[Any, str]:
    """Return a file's one document, and its text. No tag in it runs code."""
    if not path.is_file():
        raise MissingError(f"{path} does not exist")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise FormatError(f"{path} is larger than the limit of {MAX_YAML_BYTES >> 20} MB")
    content = path.read_bytes()
    try:
        _check_shape(content)
        loader = _Loader(content)
        return loader.get_single_data(), content.decode(loader.encoding or "utf-8").lstrip("\ufeff")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        raise FormatError(f"{path}, line {line}: {plain(str(error.problem))}") from error
    except yaml.reader.ReaderError as error:
        raise FormatError(
            f"{path} is not text in UTF-8 or UTF-16: {error.reason} at position {error.position}"
        ) from error
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        # PyYAML raises any of these for a value that does not fit its tag.
        raise FormatError(f"{path} cannot be read: {plain(str(error))}") from error


def _check_shape(content: bytes) -> None:
    """Refuse deep nesting, and the aliases of aliases that would make a small file huge."""
    depth, aliases, aliasing = 0, 0, set()
    anchors: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            anchors.append((event.anchor, aliases))
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
            anchor, before = anchors.pop()
            aliasing |= {anchor} if aliases > before else set()
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
            if aliases > 100 or event.anchor in aliasing or event.anchor in dict(anchors):
                raise ValueError("it has nested aliases, or more than 100")
        if depth > MAX_YAML_DEPTH:
            raise ValueError(f"it is nested more than {MAX_YAML_DEPTH} deep")
