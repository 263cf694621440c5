import itertools

import pytest
import transformers

from flyteplugins.batching.engines.encoders.tokens import stock_tokenizer
from tests.engines.encoders import tiny_encoders as tiny

LETTERS = "abcdefghijklmnop"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [10, 11])
def test_every_pair_of_lengths_is_cut_as_transformers_cuts_it(side, limit):
    library = tiny.tokenizer(model_max_length=limit, truncation_side=side)
    pairs = [(LETTERS[:first], LETTERS[:second].upper()) for first, second in itertools.product(range(14), repeat=2)]
    expected = library(pairs, truncation=True)
    ours = stock_tokenizer(library, limit, pairs=True)(pairs)
    assert [tokens.ids.tolist() for tokens in ours] == expected["input_ids"]
    assert [tokens.types.tolist() for tokens in ours] == expected["token_type_ids"]
    assert [tokens.uncut for tokens in ours] == [len(first + second) + 3 for first, second in pairs]


def test_a_tokenizer_written_in_python_is_asked_itself():
    library = transformers.ByT5Tokenizer(model_max_length=8)
    short, long = stock_tokenizer(library, 8, pairs=False)(["abc", LETTERS])
    assert (short.ids.tolist(), short.truncated) == (library("abc").input_ids, False)
    assert (long.ids.tolist(), long.truncated) == (library(LETTERS, truncation=True).input_ids, True)
