import asyncio

from flyteplugins.batching import Choice, traces
from tests.engines.contract.models import SLOTS, greedy, prompt

QUESTIONS = [Choice("the lazy dog, " * size, [" yes", " no and then"]) for size in (1, 7, 30, 50)]


async def test_an_exclusive_request_shares_no_step_and_gets_the_same_bits_under_load(llm):
    alone = await llm.map(QUESTIONS, exclusive=True)
    load = [await llm.submit(prompt(20, seed), max_tokens=20 + seed) for seed in range(2 * SLOTS)]
    load += await llm.submit_batch(QUESTIONS)
    await load[0]
    with traces() as seen:
        assert await llm.map(QUESTIONS, exclusive=True) == alone
    await asyncio.gather(*load)
    assert seen[0].requests == 1


async def test_a_lone_request_gets_the_serial_answer(llm):
    questions = [Choice(f"{size} " + "a fox " * size, [" true", " false"]) for size in (1, 9, 40)]
    assert await llm.map(questions) == await llm.map(questions, exclusive=True)


async def test_an_exclusive_request_reads_nothing_that_others_cached(llm):
    ids = prompt(300, seed=2)
    await llm.run(ids)
    cached = llm.stats.total_cached_tokens
    for _ in range(2):
        await llm.run(ids, exclusive=True)
    assert llm.stats.total_cached_tokens == cached


async def test_an_exclusive_request_may_have_more_rows_than_there_are_slots(llm):
    prompts = [prompt(7, seed) for seed in range(2 * SLOTS + 1)]
    results = await llm.map(prompts, exclusive=True, max_tokens=4)
    assert [result.token_ids for result in results] == [greedy(ids, 4) for ids in prompts]
