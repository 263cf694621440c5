"""The GPU's path: on a GPU, or on a CPU under Triton's interpreter. test_kernels.py runs these in a new process."""

import pytest
import torch
from triton.runtime.errors import OutOfResources

from flyteplugins.batching import Choice, Row
from flyteplugins.batching.engines.torch_llm import graphs, kernel_attention, sampling
from flyteplugins.batching.engines.torch_llm.attention import IMPLEMENTATION, Rule, Shape, probe
from flyteplugins.batching.engines.torch_llm.check import CHECK_LIMITS, CHECK_PAGES, Reference
from flyteplugins.batching.engines.torch_llm.decoder import KernelDecoder, uses_kernels
from flyteplugins.batching.engines.torch_llm.kernel_attention import KernelAttention, StepBuffer
from flyteplugins.batching.engines.torch_llm.layout import Layout
from flyteplugins.batching.engines.torch_llm.scheduler import Chunk, Sequence
from flyteplugins.batching.engines.torch_llm.torch_attention import TorchAttention
from tests.engines.torch_llm.helpers import assert_matches_generate, limit_cache, prompt_of, worker_for
from tests.tiny_models import PAGED, greedy, logprob, save_tiny_adapter, tiny_model, tiny_tokenizer

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ENGINE = {"device": DEVICE.type}
COMPILED = graphs.compiled


@pytest.fixture(autouse=True)
def _on_the_kernels_path(monkeypatch, caplog):
    assert uses_kernels(DEVICE)
    monkeypatch.setattr(graphs, "compiled", lambda model: model)  # it takes long, so one test does it
    yield
    assert not [record.message for record in caplog.get_records("call") if "padded batches" in record.message]


def assert_attention_matches_torch(shape, rule):
    torch.manual_seed(0)
    pages, chunks = (torch.randperm(40) + 1).tolist(), []
    for start, end in (150, 151), (0, 37), (0, 1), (130, 175):
        sequence = Sequence([0] * end, [])
        sequence.pages = [pages.pop() for _ in range(end // 16 + 1)]
        chunks.append(Chunk(sequence, start, end, 1))
    layout = Layout(chunks)
    cache = torch.randn(1, 2, 41 * 16, shape.kv_heads, shape.dim)
    padded = len(layout.ids) + 5
    q, k, v = (torch.randn(n, padded, shape.dim).transpose(0, 1) for n in (shape.heads, *[shape.kv_heads] * 2))
    expected = TorchAttention(cache.clone(), shape, layout)(q[:-5], k[:-5], v[:-5], rule)
    step = StepBuffer(shape, tokens=128, chunks=6, pages=64, device=DEVICE)
    step.write(layout)
    got = KernelAttention(cache.to(DEVICE), step)(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE), rule)
    torch.testing.assert_close(got[:-5].cpu(), expected, atol=1e-4, rtol=1e-4)
    return step


@pytest.mark.parametrize(
    ("shape", "rule"),
    [
        (Shape(1, 4, 2, 64), Rule(0.125, None, None)),
        (Shape(1, 6, 2, 20), Rule(0.3, 24, None)),
        (Shape(1, 2, 2, 8), Rule(0.5, 3, 2.0)),
        (Shape(1, 71, 1, 16), Rule(0.25, None, 30.0)),
    ],
)
def test_the_kernel_matches_the_cpu_path(shape, rule):
    assert_attention_matches_torch(shape, rule)


def test_a_launch_that_the_gpu_has_no_room_for_falls_back(monkeypatch):
    real = kernel_attention.kernels.attend

    class SmallGpu:
        def __getitem__(self, grid):
            def launch(*arguments, **constants):
                if constants["COLS"] > 16:
                    raise OutOfResources(2, 1, "shared memory")
                real[grid](*arguments, **constants)

            return launch

    monkeypatch.setattr(kernel_attention.kernels, "attend", SmallGpu())
    step = assert_attention_matches_torch(Shape(1, 2, 1, 16), Rule(0.25, None, None))
    assert [launches[0].keys for launches in step.launches.values()] == [16, 16]


def test_the_sampling_kernel_draws_what_the_cpu_path_draws():
    torch.manual_seed(0)
    probs = (3 * torch.randn(40, 9000)).softmax(-1)
    limits, states = torch.tensor([2, 0.95, 0.5, 1e-30] * 10), torch.randint(1, 2**31 - 1, (40,))
    got = sampling.draw_by_kernel(probs.to(DEVICE), limits.to(DEVICE), states.to(DEVICE))
    assert got.tolist() == sampling.draw(probs, limits, states).tolist()


@pytest.mark.parametrize("family", PAGED if ON_GPU else ["gemma2"])
def test_overlapped_steps_match_generate_through_preemption(family, monkeypatch):
    model = tiny_model(family)
    model.generation_config.eos_token_id = None
    limit_cache(monkeypatch, 6)
    with worker_for(
        model, ENGINE | {"defaults": {"ignore_eos": True}}, max_batch_size=3, target_batch_tokens=24
    ) as worker:
        assert_matches_generate(worker, model, [(14, 22), (30, 12), (12, 9), (1, 1)])
        assert worker.stats.total_preemptions > 0


def test_overlapped_steps_serve_every_kind_of_record_together(tmp_path):
    model, prompt, encode = tiny_model(num_hidden_layers=1), prompt_of(7), tiny_tokenizer().encode
    adapted = save_tiny_adapter(tmp_path, tiny_model(num_hidden_layers=1))
    model.generation_config.eos_token_id = [2, greedy(model, prompt, 3)[-1]]
    rows = [prompt, Row(prompt_of(8), repetition_penalty=2.0), Row(prompt, adapter=tmp_path, ignore_eos=True)]
    with worker_for(model, ENGINE | {"defaults": {"max_tokens": 6}}) as worker:
        early, penalized, other, scores = worker.map_sync([*rows, Choice("the", [" xy", " the"])])
        assert worker.run_sync(prompt) == early  # found to be over only after its next step was launched
        assert worker.run_sync(prompt, temperature=1.0, top_k=1) == early
    assert early.token_ids == greedy(model, prompt, 6)
    assert penalized.token_ids == greedy(model, prompt_of(8), 6, repetition_penalty=2.0)
    assert other.token_ids == greedy(adapted, prompt, 6)
    assert scores.logprobs[0] == pytest.approx(logprob(model, encode("the"), encode(" xy")[1:]), abs=1e-3)


@pytest.fixture
def decoder_and_reference():
    with torch.inference_mode():
        model = tiny_model("qwen3", hidden_size=80).to(DEVICE)
        reference = Reference(model)
        model.set_attn_implementation(IMPLEMENTATION)
        yield KernelDecoder(model, probe(model), CHECK_LIMITS, CHECK_PAGES), reference


def test_compiled_layers_at_the_sizes_of_the_graphs_give_the_stock_logits(decoder_and_reference):
    decoder, reference = decoder_and_reference
    model, compilations = COMPILED(decoder.model), torch._dynamo.utils.counters["stats"]
    if ON_GPU:
        decoder.graphs = graphs.capture(decoder, model)
    else:
        decoder.graphs = {size: lambda size=size: decoder.forward(model, size) for size in graphs.graph_sizes(64)}
    reference.check(decoder)
    assert 0 < compilations["unique_graphs"] <= 4, "every layer and size should share the code"


def test_a_model_that_cannot_be_captured_runs_without_graphs(decoder_and_reference, caplog):
    decoder, reference = decoder_and_reference
    decoder.model.model.norm.register_forward_hook(lambda _, inputs, out: out + 0 * out.sum().item())
    graphs.accelerate(decoder, reference)
    assert not decoder.graphs and "without CUDA graphs: the model waits for a tensor's values, in item" in caplog.text
    reference.check(decoder)


@pytest.mark.parametrize("family", PAGED)
def test_a_paged_family_never_makes_the_host_wait(family):
    model = tiny_model(family).to(DEVICE)
    model.set_attn_implementation(IMPLEMENTATION)
    assert graphs.host_read(model) is None


def test_graphs_that_change_the_logits_are_given_up(decoder_and_reference, monkeypatch, caplog):
    decoder, reference = decoder_and_reference
    monkeypatch.setattr(graphs, "capture", lambda _, model: {64: lambda: decoder.forward(model, 64).roll(1, 0)})
    graphs.accelerate(decoder, reference)
    assert not decoder.graphs and "without CUDA graphs: its logits differ" in caplog.text
    reference.check(decoder)
