"""Frozen, validated settings, and the TOML files that hold them."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from fewpatch.errors import InputError


class Settings(BaseModel):
    """An unknown key is an error, so that a slip of the pen never passes as a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's values, or an InputError that says what is wrong with it."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except ValueError as error:
        raise InputError(f"{path}: not a TOML file in UTF-8 ({error}). Correct it there.") from None


def merge_settings(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with `changes` laid over them. Tables merge, and a key may be dotted: `loop.steps`."""
    result = dict(values)
    for dotted, value in changes.items():
        key, _, rest = dotted.partition(".")
        if rest:
            value = {rest: value}
        if isinstance(value, Mapping):
            value = merge_settings(result[key] if isinstance(result.get(key), Mapping) else {}, value)
        result[key] = value
    return result


def validate_settings(kind: type[S], values: Mapping[str, Any], origin: object) -> S:
    """Build `kind` from `values`, or say what is wrong with each key of the file or name `origin`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        schema = kind.model_json_schema()
        known = {key for table in (schema, *schema.get("$defs", {}).values()) for key in table.get("properties", ())}
        faults = []
        for fault in error.errors():
            key = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden":
                close = difflib.get_close_matches(str(fault["loc"][-1]), known - {fault["loc"][-1]}, n=1)
                hint = f"did you mean `{close[0]}`?" if close else "remove it"
                faults.append(f"unknown key `{key}` ({hint})")
            else:
                cause = fault["msg"].removeprefix("Value error, ")
                faults.append(f"`{key}`: {cause}" if key else cause)
        raise InputError(f"{origin}: {'; '.join(faults)}.") from None
