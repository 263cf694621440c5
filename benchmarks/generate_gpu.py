"""`TorchLLM` on a GPU, with random weights in the shapes of published models. It needs no download and no flyte."""

import argparse
import itertools
import string
import time

from benchmarks.chat_mix import chat_mix, reworded, warm_up_mix
from benchmarks.generation_peers import padded_batches, through, tokens_per_s
from benchmarks.table import figure, heading, ratio
from flyteplugins.batching import TorchLLM, Worker

SLOTS = 256
FIELDS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"
SHAPES = {
    "0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 128),
    "8B": ("llama", 128_256, 4096, 14_336, 32, 32, 128),
    "tiny": ("qwen3", 30_000, 32, 32, 1, 8, 8),
}
ROOFLINE_TARGETS = {"0.6B": 0.38, "8B": 0.53}
# What each card sustains: dense bf16 operations, and bytes of memory traffic, in a second.
CARDS = {"H100": (798e12, 3.0e12), "H200": (798e12, 4.3e12)}


def random_model(shape, device):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    family, *sizes = SHAPES[shape]
    config = dict(zip(FIELDS, sizes, strict=True), num_key_value_heads=8, max_position_embeddings=8192)
    config = AutoConfig.for_model(family, **config, tie_word_embeddings=family == "qwen3")
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def made_up_tokenizer(size):
    """A byte-level vocabulary of the model's size, so that detokenizing costs what it really does."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    backend = Tokenizer(models.BPE(dict(zip(words, range(size), strict=False)), []))
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def floor_s(model, requests, flops_per_s, bytes_per_s):
    """The least time that the work can take: the longer of its arithmetic and its memory traffic."""
    config = model.config
    body = sum(weight.numel() for weight in model.model.layers.parameters())
    head = config.vocab_size * config.hidden_size
    outputs = [wanted for _, wanted in requests]
    flops = 2 * body * sum(len(prompt) + wanted for prompt, wanted in requests) + 2 * head * sum(outputs)
    steps = max(sum(outputs) / SLOTS, max(outputs))
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache_reads = sum(wanted * (len(prompt) + wanted / 2) for prompt, wanted in requests)
    return max(flops / flops_per_s, (2 * (body + head) * steps + token_bytes * cache_reads) / bytes_per_s)


def measure(shape, device, card, requests, peer_sizes):
    heading(f"Generation on {card}: the {shape} shape in bf16, {len(requests):,} requests, {SLOTS} slots")
    model = random_model(shape, device)
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    few, warm_up = reworded(requests[:SLOTS], 1), warm_up_mix(gpu=device == "cuda")
    began = time.perf_counter()
    with Worker(TorchLLM(lambda: (model, tokenizer), device=device), max_batch_size=SLOTS) as worker:
        figure("start-up: checks, compiling and graphs (target: under 60)", time.perf_counter() - began, "s")
        greedy, sampled = through(worker), through(worker, temperature=0.8, top_p=0.95)
        greedy(warm_up)
        sampled(warm_up)
        rate = tokens_per_s(greedy, requests)
        figure("TorchLLM, greedy", rate, "tokens/s")
        for limits in (limits for name, limits in CARDS.items() if name in card):
            share = floor_s(model, requests, *limits) * rate / sum(wanted for _, wanted in requests)
            ratio("share of the roofline", share, at_least=ROOFLINE_TARGETS.get(shape))
        sampled_rate = tokens_per_s(sampled, reworded(requests, 0))
        ratio("temperature=0.8, top_p=0.95 against greedy", sampled_rate / rate, at_least=0.85)
        ours = tokens_per_s(greedy, few) if peer_sizes else None
    if peer_sizes:
        padded_batches(model, 4)(warm_up)
        theirs = max(tokens_per_s(padded_batches(model, size), few) for size in peer_sizes)
        figure(f"TorchLLM, {len(few)} requests", ours, "tokens/s")
        figure(f"padded generate, {len(few)} requests, best of batch sizes {list(peer_sizes)}", theirs, "tokens/s")
        ratio("TorchLLM against padded generate", ours / theirs, at_least=20)


def main(rehearse=False, peer_sizes=(128,)):
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, which would slow the peer
    if rehearse:
        measure("tiny", "cpu", "a CPU, rehearsing for an H100", chat_mix(4), peer_sizes)
    elif torch.cuda.is_available():
        card, requests = torch.cuda.get_device_name(), chat_mix(2048, gpu=True)
        measure("0.6B", "cuda", card, requests, peer_sizes)
        measure("8B", "cuda", card, requests, ())
    else:
        heading("Generation on a GPU: not run, since there is none")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU with a tiny model; figures mean nothing")
    parser.add_argument("--sizes", nargs="+", type=int, default=[128], help="batch sizes of the padded peer")
    arguments = parser.parse_args()
    main(arguments.rehearse, arguments.sizes)
