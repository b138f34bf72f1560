"""Labels, levels and transform states as JSON. Decoding builds only the types listed here."""

import datetime
import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

# Each tag's types, the function that gives its JSON arguments, and the inverse of that.
_CODECS: dict[str, tuple[Any, Callable[[Any], Any], Callable[..., Any]]] = {
    "dict": (dict, lambda value: list(map(list, value.items())), lambda *items: dict(items)),
    "tuple": (tuple | range, list, lambda *items: items),
    "array": (np.ndarray, lambda value: [value.tolist()], np.array),
    "bytes": (bytes, lambda value: [value.hex()], bytes.fromhex),
    "decimal": (Decimal, lambda value: [str(value)], Decimal),
    "interval": (pd.Interval, lambda v: [v.left, v.right, v.closed], pd.Interval),
    "period": (pd.Period, lambda value: [str(value), value.freqstr], pd.Period),
    "timedelta": (datetime.timedelta, lambda v: [pd.Timedelta(v).isoformat()], pd.Timedelta),
    "timestamp": (datetime.datetime, lambda value: [value.isoformat()], pd.Timestamp),
    "date": (datetime.date, lambda value: [value.isoformat()], datetime.date.fromisoformat),
}


def encode_json(value: Any) -> str:
    """Return `value` as JSON, or raise a TypeError if it holds an unsupported type."""
    return json.dumps(_encode(value))


def decode_json(text: str) -> Any:
    """Invert `encode_json`."""
    return json.loads(text, object_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_encode, value))
    if isinstance(value, dict) and all(isinstance(key, str) for key in value) and "$" not in value:
        return {key: _encode(item) for key, item in value.items()}
    for tag, (types, get_arguments, _) in _CODECS.items():
        if isinstance(value, types):
            return {"$": tag, "arguments": _encode(get_arguments(value))}
    raise TypeError(f"a value of type {type(value).__name__} cannot be saved")


def _decode(entries: dict[str, Any]) -> Any:
    return _CODECS[entries["$"]][2](*entries["arguments"]) if "$" in entries else entries
