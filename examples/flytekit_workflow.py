"""A flytekit (Flyte 1) workflow whose tasks share one model.

    pyflyte run examples/flytekit_workflow.py quiz

On a cluster each task has a pod of its own. Serve `llm` and set FLYTE_BATCHING_URL_LLM, and they still share it.
"""

from flytekit import map_task, task, workflow

from flyteplugins.batching import Chat, TorchLLM, Worker
from flyteplugins.batching.flytekit import worker_task

llm = Worker(TorchLLM("HuggingFaceTB/SmolLM2-135M-Instruct", defaults={"max_tokens": 16}), name="llm")
BRIEFLY = "Answer in one short sentence."


@task
def write_questions(countries: list[str]) -> list[list[str]]:
    return [[f"What is the capital of {name}?", f"What language is spoken in {name}?"] for name in countries]


@worker_task(llm, retries=2, cache=True, cache_version="1")
async def answer(questions: list[str]) -> list[str]:
    completions = await llm.map([Chat(question, system=BRIEFLY) for question in questions])
    return [completion.text for completion in completions]


@task
def join(answers: list[list[str]]) -> str:
    return "\n".join(" ".join(about_one) for about_one in answers)


@workflow
def quiz(countries: list[str] = ["France", "Japan", "Italy"]) -> str:  # noqa: B006
    return join(answers=map_task(answer)(questions=write_questions(countries=countries)))
