import pytest

from flyteplugins.batching import Chat, Choice, RecordError
from tests.engines.contract.models import encode, reference
from tests.tiny_models import logprob

OPTIONS = [" yes", " no", " no, the dog", " no, the fox", " yes", " Ünï"]


def expected(prompt, options):
    return pytest.approx([logprob(reference(), prompt, encode(text, special=False)) for text in options], abs=1e-3)


async def test_scores_match_a_plain_forward_pass(llm):
    raw, chat = await llm.map([Choice("the answer is", OPTIONS), Choice(Chat("a fox?"), OPTIONS)])
    assert raw.logprobs == expected(encode("the answer is"), OPTIONS)
    assert chat.logprobs == expected(encode("<s><|user|>a fox?</s><|assistant|>", special=False), OPTIONS)
    assert raw.best == OPTIONS[raw.logprobs.index(max(raw.logprobs))]


async def test_hundreds_of_options_are_scored(llm):
    options = [space + chr(code) for code in range(1, 128) for space in ("", " ")]
    assert (await llm.run(Choice("age:", options))).logprobs == expected(encode("age:"), options)


async def test_questions_about_one_text_read_it_once(llm):
    text = "Q" + "0123456789" * 26
    prompts = [f"{text} {number}?" for number in range(4)]
    before = llm.stats.total_batch_cost
    results = await llm.map([Choice(prompt, ["A", "B", "CD"]) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        assert result.logprobs == expected(encode(prompt), ["A", "B", "CD"])
    assert llm.stats.total_batch_cost - before < 1.5 * len(text)


async def test_a_choice_shares_a_request_with_generation_and_fails_alone(llm):
    records = [Choice("a", ["b"]), "a", Choice("a", []), Choice("7" * 505, ["123456789"])]
    scores, completion, *errors = await llm.map(records, return_exceptions=True)
    assert (scores.best, completion.prompt_tokens) == ("b", 2)
    assert [type(error) for error in errors] == [RecordError] * 2
