from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest

from flyteplugins.batching import RecordError, Row
from tests.engines.contract.models import greedy, prompt


@dataclass
class Pet:
    kind: Literal["fox", "dog"]
    lazy: bool


class Owner(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=99)
    pet: Pet


FLAGS = {"type": "array", "items": {"const": True}, "minItems": 2, "maxItems": 2}


async def test_each_row_follows_its_own_schema_or_none(llm):
    rows = [Row("a", schema=Pet), Row("a", schema=Owner, temperature=1.0), Row("a", schema=FLAGS), prompt(5)]
    pet, owner, flags, free = await llm.map(rows, max_tokens=80)
    assert isinstance(pet.parse(Pet), Pet)
    assert isinstance(owner.parse(Owner).pet, Pet)
    assert (flags.text, flags.finish_reason, flags.parse(FLAGS)) == ("[true, true]", "stop", [True, True])
    assert free.token_ids == greedy(prompt(5), 80)


async def test_output_that_was_cut_off_says_so(llm):
    result = await llm.run("a", schema=Pet, max_tokens=3)
    assert result.finish_reason == "length"
    with pytest.raises(RecordError, match="cut off"):
        result.parse(Pet)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "dog"},
        {"$ref": "#/nowhere"},
        {"$ref": "#"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
)
async def test_a_bad_schema_fails_alone(llm, schema):
    error, result = await llm.map([Row("a", schema=schema), prompt(5)], return_exceptions=True)
    assert isinstance(error, RecordError)
    assert result.token_ids == greedy(prompt(5), 12)
