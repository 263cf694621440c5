"""Which tokens run in the next step. A synchronous state machine, with no model and no clock."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from .pages import PAGE, PagePool, pages_for


class Sequence:
    """Tokens on their way through the model.

    The first `computed` are in the cache, and logits are wanted from position `read_from` on. `names` identify the
    leading pages that may be shared. Sequences with different `key`s never share a step.
    """

    def __init__(self, prompt: list[int], names: list[Hashable], key: Hashable = None) -> None:
        self.tokens = list(prompt)
        self.names = names
        self.key = key
        self.pages: list[int] = []
        self.computed = 0
        self.read_from = len(prompt) - 1
        self.last_turn = 0
        self.preempted = False

    def extend(self) -> bool:
        """Called once every token is computed: add more, or return False to leave."""
        return False


class Chunk(NamedTuple):
    """A sequence's positions from `start` up to `end`. Logits are wanted for the last `reads` of them."""

    sequence: Sequence
    start: int
    end: int
    reads: int


@dataclass
class Step:
    """What to run, and what planning it saved and cost."""

    chunks: list[Chunk] = field(default_factory=list)
    tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Call `plan`, run the step, then call `advance`. A step that could not run is simply planned again.

    Every running sequence is older than every waiting one, and both lists are in order of age.
    """

    def __init__(self, pool: PagePool, slots: int, max_reads: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._slots = slots
        self._max_reads = max_reads
        self._turn = 0

    def add(self, sequence: Sequence) -> None:
        """At its longest it must fit the pool alone."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free its slot and its pages, if it still has any."""
        if sequence.pages:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self, max_tokens: int) -> Step:
        """The oldest sequences of the key whose turn it is, so decoding comes before new prompts."""
        step = Step()
        self._grow(step)
        self._start(step)
        reads_left = self._max_reads
        coming: set[Hashable] = set()
        for sequence in self._take_turn():
            if step.tokens == max_tokens or not reads_left:
                break
            if sequence.computed < sequence.read_from:
                step.cached_tokens += self._reuse(sequence)
                if self._next_name(sequence) in coming:
                    continue  # an older sequence is about to compute that very page
                coming.update(sequence.names[sequence.computed // PAGE :])
            start = sequence.computed
            end = min(len(sequence.tokens), start + max_tokens - step.tokens, sequence.read_from + reads_left)
            reads = max(0, end - sequence.read_from)
            step.chunks.append(Chunk(sequence, start, end, reads))
            step.tokens += end - start
            reads_left -= reads
        return step

    def advance(self, step: Step) -> None:
        for sequence, start, end, reads in step.chunks:
            for index in range(start // PAGE, min(end // PAGE, len(sequence.names))):
                self.pool.publish(sequence.pages[index], sequence.names[index])
            sequence.computed = end
            sequence.read_from += reads
            if end == len(sequence.tokens) and not sequence.extend():
                self.remove(sequence)

    def _grow(self, step: Step) -> None:
        """Give each running sequence pages for its new tokens, taking them from the youngest when none is left."""
        for sequence in self.running:
            while sequence.pages and len(sequence.pages) * PAGE < len(sequence.tokens):
                if self.pool.available:
                    sequence.pages.append(self.pool.take())
                else:
                    youngest = self.running.pop()
                    self._release(youngest)
                    youngest.preempted = True
                    self.waiting.appendleft(youngest)
                    step.preemptions += 1

    def _start(self, step: Step) -> None:
        while self.waiting and len(self.running) < self._slots:
            sequence = self.waiting[0]
            cached = self._reuse(sequence)
            missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
            # A page is kept back for each running sequence, or the newcomer would be preempted at once.
            if missing + len(self.running) > self.pool.available:
                self._release(sequence)
                return
            sequence.pages += [self.pool.take() for _ in range(missing)]
            sequence.last_turn = self._turn
            self.running.append(self.waiting.popleft())
            step.cached_tokens += cached

    def _take_turn(self) -> list[Sequence]:
        if not self.running:
            return []
        key = min(self.running, key=lambda sequence: sequence.last_turn).key
        chosen = [sequence for sequence in self.running if sequence.key == key]
        self._turn += 1
        for sequence in chosen:
            sequence.last_turn = self._turn
        return chosen

    def _reuse(self, sequence: Sequence) -> int:
        """Skip the pages that are in the prefix cache, and return how many prompt tokens that saves."""
        before = sequence.computed
        while (name := self._next_name(sequence)) is not None and (page := self.pool.share(name)) is not None:
            index = sequence.computed // PAGE
            self.pool.release(sequence.pages[index : index + 1])
            sequence.pages[index : index + 1] = [page]
            sequence.computed += PAGE
        return 0 if sequence.preempted else sequence.computed - before

    def _next_name(self, sequence: Sequence) -> Hashable | None:
        index, written = divmod(sequence.computed, PAGE)
        shareable = min(len(sequence.names), sequence.read_from // PAGE)
        return sequence.names[index] if index < shareable and not written else None

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
