"""The `schema` option, as a JSON Schema."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from ...errors import RecordError


def json_schema(schema: Any) -> str:
    """The JSON Schema, as text, of a dict, a dataclass or a pydantic model. Properties keep their order."""
    is_model = isinstance(schema, type) and (dataclasses.is_dataclass(schema) or hasattr(schema, "model_json_schema"))
    if not is_model and not isinstance(schema, Mapping):
        raise RecordError(
            f"schema must be a JSON Schema as a dict, a dataclass or a pydantic model, not {schema!r:.80}"
        )
    try:
        return _of_class(schema) if is_model else json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RuntimeError, NameError) as error:
        raise RecordError(f"schema can't be written as a JSON Schema: {error}") from error


@functools.lru_cache(maxsize=128)
def _of_class(cls: type) -> str:
    from pydantic import TypeAdapter

    schema = TypeAdapter(cls).json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:  # or the model could spend its tokens on fields that the class drops
            part.setdefault("additionalProperties", False)
    return json.dumps(schema)
