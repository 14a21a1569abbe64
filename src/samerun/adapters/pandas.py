"""pandas objects as plain values and arrays, and back."""

from typing import Any

import numpy as np
import pandas as pd

from samerun.adapters.nests import children
from samerun.core.protocols import ArrayAdapter


def take_apart(frame: Any) -> dict[str, Any]:
    """Return all that a DataFrame or Series holds."""
    if frame.ndim == 1:
        return {"index": _index(frame.index), "name": frame.name, "values": _column(frame)}
    columns = [_column(frame.iloc[:, number]) for number in range(frame.shape[1])]
    return {"index": _index(frame.index), "columns": _index(frame.columns), "values": columns}


def put_together(parts: dict[str, Any]) -> Any:
    """Undo `take_apart`."""
    index = _made_index(parts["index"])
    if "columns" not in parts:
        return _made_column(parts["values"]).set_axis(index).rename(parts["name"])
    columns = {n: _made_column(column) for n, column in enumerate(parts["values"])}
    frame = pd.DataFrame(columns, index=range(len(index)))
    return frame.set_axis(index).set_axis(_made_index(parts["columns"]), axis=1)


def overwrite(live: Any, frame: Any) -> None:
    """Give `live` the contents of `frame`, as pandas' own `inplace=True` does."""
    live._update_inplace(frame)
    if frame.ndim == 1:
        live.name = frame.name


def _column(column: Any) -> dict[str, Any]:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return {
            "codes": np.asarray(column.array.codes),
            "categories": _column(dtype.categories),
            "ordered": bool(dtype.ordered),
        }
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"utc": np.asarray(column.array.tz_convert(None)), "zone": str(dtype.tz)}
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        return {"array": column.to_numpy()}
    return {
        "dtype": str(dtype),
        "items": [None if item is pd.NA else item for item in column.tolist()],
    }


def _made_column(parts: dict[str, Any]) -> Any:
    if "codes" in parts:
        categories = pd.Index(_made_column(parts["categories"]))
        return pd.Series(pd.Categorical.from_codes(parts["codes"], categories, parts["ordered"]))
    if "utc" in parts:
        return pd.Series(parts["utc"]).dt.tz_localize("UTC").dt.tz_convert(parts["zone"])
    return (
        pd.Series(parts["array"])
        if "array" in parts
        else pd.Series(parts["items"], dtype=parts["dtype"])
    )


def _index(index: Any) -> dict[str, Any]:
    if isinstance(index, pd.RangeIndex):
        return {"range": [index.start, index.stop, index.step], "names": [index.name]}
    levels = [_column(index.get_level_values(level)) for level in range(index.nlevels)]
    return {"levels": levels, "names": list(index.names), "freq": getattr(index, "freqstr", None)}


def _made_index(parts: dict[str, Any]) -> Any:
    if "range" in parts:
        return pd.RangeIndex(*parts["range"]).set_names(parts["names"])
    levels = [_made_column(level) for level in parts["levels"]]
    index = pd.Index(levels[0]) if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    if parts["freq"]:
        index.freq = parts["freq"]
    return index.set_names(parts["names"])


class PandasTables(ArrayAdapter):
    """A DataFrame is recorded column by column."""

    def recognises(self, cls: type) -> bool:
        return issubclass(cls, pd.DataFrame | pd.Series)

    def parts(self, value: Any) -> list[tuple[Any, Any]] | None:
        return list(value.items()) if value.ndim == 2 else children(value.to_numpy())

    def labels(self, value: Any) -> list[tuple[str, Any]]:
        index = value.index.to_numpy()
        return [
            ("__index__", np.array([*map(repr, index)], str) if index.dtype.hasobject else index)
        ]


ADAPTERS = [PandasTables()]
