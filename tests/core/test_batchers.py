import asyncio
import dataclasses
import inspect

import flyte.extras
import numpy as np
import pytest

import flyteplugins.batching as ours
from flyteplugins.batching import DynamicBatcher, Prompt, RecordError, TokenBatcher
from tests.gates import Gate, results_of, settle, until

FOREVER_S = 3600
either = pytest.mark.parametrize("home", [flyte.extras, ours], ids=["flyte.extras", "ours"])


async def echo(batch):
    return batch


def test_it_has_every_argument_default_and_stats_field_of_flyte_extras():
    theirs = inspect.signature(flyte.extras.DynamicBatcher).parameters
    mine = inspect.signature(DynamicBatcher).parameters
    assert {name: mine[name].default for name in theirs} == {name: each.default for name, each in theirs.items()}
    TokenBatcher(
        **{n: p.default for n, p in inspect.signature(flyte.extras.TokenBatcher).parameters.items()}
        | {"process_fn": echo}
    )
    assert dataclasses.asdict(flyte.extras.BatchStats()).items() <= dataclasses.asdict(ours.BatchStats()).items()


@either
async def test_errors_have_the_types_and_wording_of_flyte_extras(home):
    async def too_few(batch):
        return batch[1:]

    with pytest.raises(TypeError, match=r"^TokenBatcher requires either 'inference_fn' or 'process_fn'$"):
        home.TokenBatcher()
    batcher = home.TokenBatcher[int, int](too_few)
    with pytest.raises(RuntimeError, match=r"^TokenBatcher is not running. Call start\(\) or use 'async with'.$"):
        await batcher.submit(1)
    async with batcher:
        assert batcher.is_running
        with pytest.raises(RuntimeError, match=r"^TokenBatcher is already running$"):
            await batcher.start()
        errors = await results_of(batcher, [1, 2])
    assert [repr(error) for error in errors] == [
        "ValueError('process_fn returned 1 results for batch of 2 records')"
    ] * 2
    assert not batcher.is_running
    assert (batcher.stats.total_submitted, batcher.stats.total_completed, batcher.stats.total_batches) == (2, 2, 1)


@either
async def test_cost_comes_from_the_call_then_the_estimator_then_the_record_then_the_default(home):
    class Costly:
        def estimate_cost(self):
            return 7

    async def cost(kind, record, settings=None, **options):
        async with kind(echo, batch_timeout_s=0, **(settings or {})) as batcher:
            await (await batcher.submit(record, **options))
        return batcher.stats.total_batch_cost

    assert await cost(home.TokenBatcher, "x", {"token_estimator": len}, estimated_tokens=9, estimated_cost=4) == 9
    assert await cost(home.TokenBatcher, "xy", {"token_estimator": len, "cost_estimator": id}) == 2
    assert await cost(home.TokenBatcher, flyte.extras.Prompt("x" * 40)) == 11
    assert await cost(home.TokenBatcher, Prompt("x" * 40)) == 11
    assert await cost(home.TokenBatcher, Costly()) == 7
    assert await cost(home.TokenBatcher, "x", {"default_token_estimate": 5, "default_cost": 3}) == 5
    assert await cost(home.DynamicBatcher, Prompt("x" * 40), {"default_cost": 3}) == 3


@either
async def test_as_many_records_are_accepted_before_submit_blocks(home):
    release, futures = asyncio.Event(), []

    async def held(batch):
        await release.wait()
        return batch

    async def fill():
        for record in range(100):
            futures.append(await batcher.submit(record))

    async with home.DynamicBatcher(held, max_queue_size=10, max_batch_size=4, batch_timeout_s=5) as batcher:
        filling = asyncio.create_task(fill())
        for _ in range(20):
            await settle()
        accepted = len(futures)
        release.set()
        await filling
    assert accepted == 10 + 4 * 4
    assert await asyncio.gather(*futures) == list(range(100))


async def test_a_batch_keeps_to_the_budget_and_the_size_and_a_huge_record_runs_alone():
    gate = Gate()
    async with DynamicBatcher(gate.process, cost_estimator=int, target_batch_cost=10, max_batch_size=3) as batcher:
        await results_of(batcher, [4, 4, 4, 99, 1, 1, 1, 1])
    assert gate.batches == [[4, 4], [4], [99], [1, 1, 1], [1]]


async def test_a_lone_client_never_waits_for_the_time_out():
    async with DynamicBatcher(echo, batch_timeout_s=FOREVER_S) as batcher, asyncio.timeout(30):
        assert [await (await batcher.submit(record)) for record in range(20)] == list(range(20))


async def test_clients_that_come_straight_back_end_up_in_one_batch():
    sizes = []

    async def slow(batch):
        sizes.append(len(batch))
        await asyncio.sleep(0.1)
        return batch

    async def client(starts_after):
        await until(lambda: len(sizes) >= starts_after)
        for record in range(6):
            await (await batcher.submit(record))
            await settle()

    async with DynamicBatcher(slow) as batcher:
        await asyncio.gather(*[client(starts_after=index % 2) for index in range(16)])
    assert sizes[0] == 8
    assert sizes.count(16) >= 3


async def test_a_batch_under_the_minimum_waits_for_more_and_holds_up_no_other_key():
    gate = Gate()
    async with DynamicBatcher(gate.process, min_batch_size=3, max_wait_s=FOREVER_S) as batcher:
        rare = await batcher.submit("rare", key="rare")
        first = await batcher.submit(1)
        await settle()
        await asyncio.gather(first, results_of(batcher, [2, 3]))
        assert not rare.done()
    assert gate.batches == [[1, 2, 3], ["rare"]]


async def test_a_batch_under_the_minimum_does_not_wait_for_ever():
    async with DynamicBatcher(echo, min_batch_size=3, max_wait_s=0.01) as batcher, asyncio.timeout(30):
        assert await results_of(batcher, [1]) == [1]


async def test_a_newcomer_is_in_one_of_the_next_two_batches_though_the_queue_is_full():
    gate = Gate(shut=True)
    async with DynamicBatcher(gate.process) as batcher:
        hog = asyncio.create_task(batcher.submit_batch(range(50_000)))
        await gate.reached()
        await until(lambda: batcher.stats.queue_depth == 5_000 + 3 * 256)
        newcomer = asyncio.create_task(batcher.submit("new", key="rare"))
        await settle()
        assert not newcomer.done()
        gate.open()
        await asyncio.gather(*await hog, await newcomer)
    assert ["new"] in gate.batches[1:3]


async def test_freed_room_goes_to_callers_in_turn():
    gate, accepted = Gate(shut=True), []

    async def submit(name, count):
        await batcher.submit_batch([name] * count)
        accepted.append(name)

    async with DynamicBatcher(gate.process, max_queue_size=1, max_batch_size=2, prefetch_batches=0) as batcher:
        await batcher.submit_batch(["first"] * 3)
        await gate.reached()
        callers = [asyncio.create_task(submit(*each)) for each in [("hog", 50), ("small", 1)]]
        await settle()
        gate.let_one_through()
        await until(lambda: accepted)
        assert accepted == ["small"]
        gate.open()
        await asyncio.gather(*callers)


async def test_a_call_holds_at_most_so_many_requests_of_any_length():
    gate = Gate()
    async with DynamicBatcher(gate.process, max_batch_requests=2) as batcher:
        for name in "abc":
            await batcher.submit_batch([name] * 3)
        await results_of(batcher, "xyz")
    assert ["".join(batch) for batch in gate.batches] == ["aaabbb", "cccx", "yz"]


async def test_keys_and_exclusive_requests_share_no_call():
    gate = Gate()
    async with DynamicBatcher(gate.process) as batcher:
        for record, options in [
            ("a", {"key": [1]}),
            ("b", {}),
            ("c", {"exclusive": True}),
            ("d", {"key": [1]}),
            ("e", {}),
        ]:
            await batcher.submit(record, **options)
    assert gate.batches == [["a", "d"], ["b", "e"], ["c"]]


async def test_in_serial_mode_a_long_request_yields_between_its_calls():
    gate = Gate()
    async with DynamicBatcher(gate.process, mode="serial", max_batch_size=2) as batcher:
        await asyncio.gather(batcher.submit_batch("aaaaa"), batcher.submit("b"), batcher.submit("c"))
    assert ["".join(batch) for batch in gate.batches] == ["aa", "b", "c", "aa", "a"]


async def test_a_cancelled_record_that_has_not_started_never_runs():
    gate = Gate(shut=True)
    async with DynamicBatcher(gate.process) as batcher:
        await batcher.submit("running")
        await gate.reached()
        unwanted, _ = await batcher.submit_batch(["unwanted", "wanted"])
        unwanted.cancel()
        assert (batcher.stats.queue_depth, batcher.stats.total_cancelled) == (1, 1)
        gate.open()
    assert gate.records == ["running", "wanted"]


async def test_results_may_be_an_array():
    async def double(batch):
        return np.array(batch) * 2

    async with DynamicBatcher(double) as batcher:
        assert await results_of(batcher, [1, 2]) == [2, 4]


async def test_a_second_loop_gets_a_clear_error():
    async with DynamicBatcher(echo) as batcher:
        for call in (batcher.submit(1), batcher.submit_batch([1]), batcher.stop()):
            with pytest.raises(RuntimeError, match=r"another event loop.*use a Worker"):
                await asyncio.to_thread(asyncio.run, call)


def test_it_can_start_again_after_its_loop_has_ended():
    batcher = DynamicBatcher(echo)

    async def use():
        await batcher.start()
        await batcher.submit("left behind", key="never awaited")
        return await results_of(batcher, [1])

    assert asyncio.run(use()) == [1]
    with pytest.raises(RuntimeError, match="not running"):
        asyncio.run(batcher.submit(1))
    assert asyncio.run(use()) == [1]


async def test_costs_that_make_no_sense_are_refused():
    async with DynamicBatcher(echo) as batcher:
        for cost in (-1, float("nan"), float("inf"), "3"):
            with pytest.raises(RecordError, match="cost must be"):
                await batcher.submit(1, estimated_cost=cost)
        with pytest.raises(ValueError, match="1 costs for 2 records"):
            await batcher.submit_batch([1, 2], estimated_cost=[1])


@pytest.mark.parametrize(
    "setting",
    [
        {"max_batch_size": 0},
        {"max_batch_size": 2.5},
        {"target_batch_cost": -1},
        {"min_batch_size": 257},
        {"batch_timeout_s": float("nan")},
        {"max_wait_s": float("inf")},
        {"max_queue_size": -1},
        {"max_batch_requests": 0},
        {"call_timeout_s": 0},
        {"mode": "parallel"},
        {"isolate_failures": "no"},
    ],
    ids=str,
)
def test_settings_that_make_no_sense_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        DynamicBatcher(echo, **setting)
