"""Writing one dump, in ACCV-Lab's layout."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from samerun.comparison.measure.errors import exact_floats
from samerun.core.dtypes import Array, as_bytes, family, name_of
from samerun.core.entry import Kind
from samerun.dumper import images
from samerun.dumper.tree import DumpType, Leaf, walk
from samerun.storage.documents import swap_folder
from samerun.storage.foreign.dumps import DOCUMENTS, SIDE_SUFFIXES, STRINGS, replaced_name

_MAX_NAME_BYTES = 180


def write_dump(folder: Path, number: int, nests: dict[Kind, dict[str, Any]]) -> None:
    """Write dump `number` beside any older one, and then swap the two."""
    new = folder / f".{number}.new"
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        for kind, nest in nests.items():
            if nest or kind == "value":
                _write_json(
                    new / DOCUMENTS[kind], _Document(new, DOCUMENTS[kind]).content(nest, "")
                )
        texts = [item for nest in nests.values() for _, item in walk(nest) if isinstance(item, str)]
        if lookalikes := [text for text in texts if text.endswith(SIDE_SUFFIXES)]:
            _write_json(new / STRINGS, lookalikes)
        swap_folder(new, folder / str(number), folder / replaced_name(number))
    finally:
        shutil.rmtree(new, ignore_errors=True)


def json_parts(array: Array) -> dict[str, Array] | Array:
    """Return an array in a dtype that JSON can hold. A complex one becomes `real` and `imag`."""
    kind = family(name_of(array.dtype))
    if kind == "complex":
        wide = exact_floats(array.reshape(-1)).reshape(array.shape)
        return {"real": wide.real.astype(np.float64), "imag": wide.imag.astype(np.float64)}
    if kind == "float":
        return array if array.dtype in (np.float16, np.float32) else array.astype(np.float64)
    return array.astype(str) if kind == "opaque" else array


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="ascii")


class _Document:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._taken: set[str] = set()

    def content(self, item: Any, path: str) -> Any:
        """Return what stands in the JSON for `item`, writing its side files."""
        if isinstance(item, dict):
            return {
                key: self.content(child, f"{path}.{key}" if path else key)
                for key, child in item.items()
            }
        if isinstance(item, list):
            return [self.content(child, f"{path}.{n}") for n, child in enumerate(item)]
        if not isinstance(item, Leaf):
            return item
        if (array := item.array) is None:
            return None
        if item.type is DumpType.JSON:
            parts = json_parts(array)
            return (
                {k: v.tolist() for k, v in parts.items()}
                if isinstance(parts, dict)
                else parts.tolist()
            )
        if item.type is DumpType.BINARY:
            meta = {
                "file_data_shape": array.shape,
                "file_data_dtype": f"torch.{name_of(array.dtype)}",
            }
            name, file = self._side_file(path, ".bin", meta)
            file.write_bytes(as_bytes(array).data)
            return name
        names = np.empty(images.leading_shape(array, item.type, path), object)
        for index, picture in images.pictures(array, item.type, path):
            meta = {
                "original_range": picture.extent.tolist(),
                "image_format": images.FORMATS[item.type],
            }
            meta |= {"nonfinite": picture.nonfinite} if picture.nonfinite else {}
            names[index], file = self._side_file(".".join([path, *map(str, index)]), ".png", meta)
            pixels = picture.pixels
            Image.fromarray(pixels[..., ::-1] if item.type is DumpType.IMAGE_BGR else pixels).save(
                file
            )
        return names.tolist()

    def _side_file(self, path: str, suffix: str, meta: dict[str, Any]) -> tuple[str, Path]:
        """Name a side file after its path or, where that is unsafe or taken, with a hash too."""
        encoded = path.encode(errors="replace")
        stem = re.sub(
            r'[/\\:*?"<>|\x00-\x1f]', "_", encoded[:_MAX_NAME_BYTES].decode(errors="ignore")
        )
        name, attempt = stem + suffix, 0
        while (stem != path and not attempt) or name.casefold() in self._taken:
            attempt += 1
            name = f"{stem}~{xxhash.xxh32_hexdigest(encoded, attempt)}{suffix}"
        self._taken.add(name.casefold())
        file = self._folder / f"[{self._name}]{name}"
        _write_json(file.with_name(f"{file.name}.meta.json"), meta)
        return name, file
