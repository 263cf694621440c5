"""vLLM on reusable GPU pods. Each task sends its share of the prompts, and the tasks on a pod fill one engine.

flyte run --local examples/vllm_chat.py main
"""

import asyncio

from flyteplugins.batching import VLLM, Chat, Worker, worker_environment, worker_task

# Any engine argument of vLLM goes here too, such as tensor_parallel_size=2 or quantization="fp8".
llm = Worker(VLLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048), name="llm")
env = worker_environment("vllm-chat", llm, gpu="L4:1", replicas=2)

REGIONS = [["France", "Italy", "Spain"], ["Japan", "China"], ["Egypt", "Kenya"]]


@worker_task(env, llm, retries=2)
async def capitals(countries: list[str]) -> list[str]:
    questions = [Chat(f"What is the capital of {country}?") for country in countries]
    return [completion.text for completion in await llm.map(questions, max_tokens=24, stop=".")]


@env.task
async def main() -> list[str]:
    by_region = await asyncio.gather(*(capitals(countries) for countries in REGIONS))
    return [answer for answers in by_region for answer in answers]
