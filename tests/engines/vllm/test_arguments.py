import pytest

from flyteplugins.batching import VLLM, EngineError, Worker
from flyteplugins.batching.core.settings import Settings

pytestmark = pytest.mark.vllm


def arguments_for(engine, **chosen):
    from flyteplugins.batching.engines.vllm.arguments import engine_arguments

    return engine_arguments(engine, Settings(**engine.preferred_settings() | chosen), adapters=False)


def test_either_name_of_a_limit_sets_it_for_both_the_worker_and_vllm(folder):
    ours = arguments_for(VLLM(folder), max_batch_size=3, target_batch_cost=99)
    assert (ours.max_num_seqs, ours.max_num_batched_tokens) == (3, 99)
    theirs = VLLM(folder, max_num_seqs=3, max_num_batched_tokens=99)
    assert theirs.preferred_settings() == {"max_batch_size": 3, "target_batch_cost": 99}


def test_the_users_arguments_reach_vllm_over_our_defaults(folder):
    stated = {"tensor_parallel_size": 2, "quantization": "fp8", "enforce_eager": False, "max_lora_rank": 8}
    arguments = arguments_for(VLLM(folder, memory_fraction=0.4, enable_lora=True, **stated))
    assert {name: getattr(arguments, name) for name in stated} == stated
    assert (arguments.gpu_memory_utilization, arguments.kv_cache_memory_bytes) == (0.4, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel": 2}, "no engine argument 'tensor_parallel'; did you mean tensor_parallel_size"),
        ({"max_num_seqs": 16}, "max_num_seqs=16 and the worker's max_batch_size=4"),
    ],
)
def test_a_wrong_argument_fails_the_load_and_says_why(folder, arguments, message):
    with pytest.raises(EngineError, match=message):
        Worker(VLLM(folder, **arguments), max_batch_size=4).run_sync("a")


def test_one_grammar_setting_keeps_our_back_end(folder):
    grammar = arguments_for(VLLM(folder, structured_outputs_config={"reasoning_parser": "qwen3"}))
    assert grammar.structured_outputs_config.backend == "guidance"


def test_a_machine_with_no_gpu_is_told_so(folder, monkeypatch):
    from vllm.platforms.interface import UnspecifiedPlatform

    monkeypatch.setattr("flyteplugins.batching.engines.vllm.arguments.current_platform", UnspecifiedPlatform())
    with pytest.raises(EngineError, match="sees no GPU; give the task one, or use TorchLLM"):
        Worker(VLLM(folder)).run_sync("a")
