"""Concurrent Flyte tasks share one model, which is loaded once and batches their prompts together.

flyte run --local examples/quickstart.py main
"""

import asyncio

from flyteplugins.batching import Chat, TorchLLM, Worker, worker_environment, worker_task

llm = Worker(TorchLLM("HuggingFaceTB/SmolLM2-135M-Instruct"), name="llm")  # loads nothing yet
env = worker_environment("quickstart", llm)  # on a cluster: a reusable GPU pod

QUESTIONS = [
    "What is the capital of France?",
    "What is the capital of Japan?",
    "Who wrote Romeo and Juliet?",
    "Who painted the Mona Lisa?",
    "What is the largest planet in the solar system?",
    "What is the chemical symbol for gold?",
    "What do bees make?",
    "How many days are in a week?",
]


@worker_task(env, llm, retries=2)
async def answer(question: str) -> str:
    completion = await llm.run(Chat(question, system="Answer in one short sentence."), max_tokens=32)
    return completion.text


@worker_task(env, llm, report=True)
async def main() -> list[str]:
    answers = await asyncio.gather(*(answer(question) for question in QUESTIONS))

    for question, text in zip(QUESTIONS, answers, strict=True):
        print(f"{question}\n    {text}")
    stats = llm.stats
    print(
        f"\n{len(answers)} tasks shared one model: {stats.total_output_tokens} tokens in {stats.total_batches} steps, "
        f"{stats.avg_batch_requests:.1f} tasks to a step, {stats.tokens_per_s:.0f} tokens a second."
    )
    return answers
