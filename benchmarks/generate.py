"""`TorchLLM` on a CPU's chat mix, against padded `generate` and against vLLM's CPU build."""

import argparse
import os
import statistics
import subprocess
from pathlib import Path

from benchmarks.chat_mix import CPU_MODEL, CPU_REQUESTS, chat_mix, reworded, warm_up_mix
from benchmarks.generation_peers import padded_batches, through, tokens_per_s
from benchmarks.table import figure, heading, peak_memory_mb, ratio
from flyteplugins.batching import TorchLLM, Worker

REQUESTS = chat_mix(CPU_REQUESTS)
ROUNDS = 3
VLLM_PYTHON = Path(".venv-vllm/bin/python")
VLLM_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
ANSWER = "tokens/s: "


def against_padded(ours, sizes):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(CPU_MODEL, dtype=torch.float32)
    padded_batches(model, 4)(warm_up_mix())
    rates = []
    for size in sizes:
        rates.append(tokens_per_s(padded_batches(model, size), REQUESTS))
        figure(f"flyte.extras.TokenBatcher + padded generate, batch {size}", rates[-1], "tokens/s")
    ratio("TorchLLM against the best of those", ours / max(rates), at_least=2.5)


def against_vllm(run):
    """vLLM needs an environment of its own. The two take turns, so that a noisy machine treats them alike."""
    command = [VLLM_PYTHON, "-m", "benchmarks.generate", "--be-vllm"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | VLLM_ENVIRONMENT, **pipes) as peer:
        answers = (float(line.removeprefix(ANSWER)) for line in peer.stdout if line.startswith(ANSWER))
        theirs, ours = [], []
        for seed in range(ROUNDS):
            print(seed, file=peer.stdin, flush=True)
            theirs.append(next(answers))
            ours.append(tokens_per_s(run, reworded(REQUESTS, seed)))
        peer.stdin.close()
    figure("vLLM's CPU build, LLM.generate", statistics.median(theirs), "tokens/s")
    figure("TorchLLM, in turns with it", statistics.median(ours), "tokens/s")
    ratio("TorchLLM against vLLM", statistics.median(ours) / statistics.median(theirs), at_least=1.0)


def be_vllm():
    """Time one run for each seed on standard input."""
    import sys

    from vllm import LLM, SamplingParams

    llm = LLM(
        CPU_MODEL,
        dtype="float32",
        max_model_len=512,
        max_num_seqs=64,
        max_num_batched_tokens=512,
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 30,
    )

    def run(requests):
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        options = [SamplingParams(temperature=0, max_tokens=wanted, ignore_eos=True) for _, wanted in requests]
        return [result.outputs[0].token_ids for result in llm.generate(prompts, options, use_tqdm=False)]

    run(warm_up_mix())
    for seed in sys.stdin:
        print(f"\n{ANSWER}{tokens_per_s(run, reworded(REQUESTS, int(seed)))}", flush=True)


def main(peers=("padded", "vllm"), sizes=(4, 8, 16, 32)):
    heading(f"Generation on a CPU: {CPU_MODEL} in fp32, {CPU_REQUESTS} requests of the chat mix")
    with Worker(TorchLLM(CPU_MODEL, device="cpu")) as worker:
        run = through(worker)
        run(warm_up_mix())
        if "vllm" in peers and VLLM_PYTHON.exists():
            against_vllm(run)
        elif "vllm" in peers:
            print("  vLLM was not run: `make .venv-vllm/.ready` installs it")
        if "padded" not in peers:
            return
        ours = tokens_per_s(run, REQUESTS)
    figure("TorchLLM", ours, "tokens/s")
    figure("TorchLLM, peak memory", peak_memory_mb(), "MB")
    against_padded(ours, sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=["padded", "vllm"], default=["padded", "vllm"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 8, 16, 32], help="batch sizes of the padded peer")
    parser.add_argument("--be-vllm", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    be_vllm() if arguments.be_vllm else main(arguments.peers, arguments.sizes)
