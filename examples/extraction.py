"""Text in, dataclasses out: `schema=` lets the model write only JSON that fits the class.

flyte run --local examples/extraction.py main
"""

import asyncio
from dataclasses import dataclass

from flyteplugins.batching import Chat, TorchLLM, Worker, worker_environment, worker_task

llm = Worker(TorchLLM("HuggingFaceTB/SmolLM2-135M-Instruct"), name="llm")
env = worker_environment("extraction", llm)

NOTES = [
    "Maria is 34 years old and lives in Lisbon.",
    "Kenji is 52 years old and lives in Osaka.",
    "Amara, who is 27, lives in Lagos.",
]


@dataclass
class Person:
    name: str
    age: int
    city: str


@worker_task(env, llm, retries=2)
async def extract(note: str) -> Person:
    question = Chat(f"{note}\n\nGive this person's name, age and city as JSON.")
    completion = await llm.run(question, schema=Person, max_tokens=64)
    return completion.parse(Person)  # a RecordError, if max_tokens cut the output off


@env.task
async def main() -> list[Person]:
    people = await asyncio.gather(*(extract(note) for note in NOTES))
    print(*people, sep="\n")
    return people
