"""What the two kinds of record do in their slots."""

from collections.abc import Hashable, Iterator

from ...core.entries import Entry
from ..llm.prompts import Generate, Score
from ..llm.text import Output
from .jobs import Job, longest
from .sampling import Sampler
from .scheduler import Sequence


class RecordSequence(Sequence):
    """It shares pages only with sequences of its own adapter and `scope`."""

    def __init__(self, entry: Entry, scope: Hashable) -> None:
        job: Job = entry.record
        identity = job.adapter and job.adapter.identity
        super().__init__(job.task.prompt, [(scope, identity, digest) for digest in job.digests], identity)
        self.entry = entry
        self.task = job.task
        self.adapted = job.adapter and job.adapter.model
        self.ended = False


class Generation(RecordSequence):
    """Each new token is first a stand-in for its row of the step that chose it, so the next step need not wait."""

    task: Generate

    def __init__(self, entry: Entry, scope: Hashable, sampler: Sampler, output: Output) -> None:
        super().__init__(entry, scope)
        self.sampler = sampler
        self.output = output
        self.row = 0
        self._known = len(self.tokens)
        self._longest = longest(self.task)

    def extend(self) -> bool:
        self.tokens.append(-1 - self.row)
        return len(self.tokens) < self._longest

    def add(self, token: int) -> bool:
        """Take the token behind the oldest stand-in, and tell whether the output is over."""
        self.tokens[self._known] = token
        self._known += 1
        if self.output.add(token):
            return True
        self.sampler.add(token)
        return False


class Scoring(RecordSequence):
    """Reads the prompt once. Options of several tokens then take turns in the positions after it."""

    task: Score

    def __init__(self, entry: Entry, scope: Hashable) -> None:
        super().__init__(entry, scope)
        endings = self.task.endings
        self.logprobs = [0.0] * len(endings)
        self._unscored = sum(map(len, endings))
        self._longer = (option for option, ending in enumerate(endings) if len(ending) > 1)
        self._next_option()

    def extend(self) -> bool:
        self.computed = self.read_from = len(self.task.prompt)
        return self._next_option()

    def targets(self, position: int) -> Iterator[tuple[int, int]]:
        """The (option, token) pairs that the logits at this position score."""
        index = position + 1 - len(self.task.prompt)
        for option in range(len(self.logprobs)) if index == 0 else [self._option]:
            yield option, self.task.endings[option][index]

    def add(self, option: int, logprob: float) -> bool:
        """Take one token's score, and tell whether it was the last."""
        self.logprobs[option] += logprob
        self._unscored -= 1
        return not self._unscored

    def _next_option(self) -> bool:
        self._option = next(self._longer, -1)
        if self._option >= 0:
            self.tokens[len(self.task.prompt) :] = self.task.endings[self._option][:-1]
        return self._option >= 0
