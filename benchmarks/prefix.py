"""What `TorchLLM` saves by reading shared text once."""

import math
import random
import time

from benchmarks.chat_mix import CPU_MODEL, warm_up_mix
from benchmarks.generation_peers import through, tokens_per_s
from benchmarks.table import figure, heading, ratio
from flyteplugins.batching import Choice, TorchLLM, Worker

TOPICS = ["weather", "money", "animals", "music", "travel", "food", "sport", "history"]
WORDS = "the river town kept its market open while rain fell on horses and people sang about bread".split()  # noqa: SIM905
OPTIONS = [" yes", " no"]


def shared_prefixes(prompts=32, length=200, shared=160, output=4):
    heading(f"{prompts} prompts of {length} tokens that share {shared}, with {output} tokens of output")
    rng = random.Random(0)
    prefix = rng.choices(range(1000, 30000), k=shared)
    requests = [(prefix + rng.choices(range(1000, 30000), k=length - shared), output) for _ in range(prompts)]
    rates = {}
    for prefix_cache in True, False:
        with Worker(TorchLLM(CPU_MODEL, device="cpu", prefix_cache=prefix_cache)) as worker:
            through(worker)(warm_up_mix())
            rates[prefix_cache] = tokens_per_s(through(worker), requests) / output
        figure(f"TorchLLM, prefix_cache={prefix_cache}", rates[prefix_cache], "requests/s")
    ratio("with the prefix cache against without", rates[True] / rates[False], at_least=2)


def questions_about_texts(texts=1, length=1000):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    heading(f"{len(TOPICS)} questions about each text, {texts} of {length:,} tokens")
    model = AutoModelForCausalLM.from_pretrained(CPU_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(CPU_MODEL)
    bodies = [" ".join(random.Random(seed).choices(WORDS, k=length)) for seed in range(texts)]
    bodies = [tokenizer.decode(tokenizer.encode(body)[:length]) for body in bodies]
    prompts = [f"{body}\nIs this text about {topic}? Answer:" for body in bodies for topic in TOPICS]
    option_ids = [token for option in OPTIONS for token in tokenizer.encode(option)]

    @torch.inference_mode()
    def forward(prompt):
        logits = model(**tokenizer(prompt, return_tensors="pt"), logits_to_keep=1, use_cache=False).logits
        return logits[0, -1].log_softmax(-1)[option_ids].tolist()

    with Worker(TorchLLM(CPU_MODEL, device="cpu")) as worker:
        through(worker)(warm_up_mix())
        began = time.perf_counter()
        ours = worker.map_sync([Choice(prompt, OPTIONS) for prompt in prompts])
        ours_s = time.perf_counter() - began
    forward("Warm up.")
    began = time.perf_counter()
    theirs = [forward(prompt) for prompt in prompts]
    theirs_s = time.perf_counter() - began
    assert all(math.dist(scores.logprobs, plain) < 1e-2 for scores, plain in zip(ours, theirs, strict=True))
    figure("TorchLLM, Choice", len(prompts) / ours_s, "questions/s")
    figure("a forward pass for each question", len(prompts) / theirs_s, "questions/s")
    ratio("Choice against separate passes", theirs_s / ours_s, at_least=4)


def main():
    shared_prefixes()
    questions_about_texts()


if __name__ == "__main__":
    main()
