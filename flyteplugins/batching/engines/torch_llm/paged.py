"""The loop of the paged path: admit, plan a step, launch it, deliver."""

from ...core.continuous import Feed
from ...core.entries import Entry
from ...core.settings import Settings
from ..torch_setup import running_on
from .decoder import Decoder, uses_kernels
from .flight import Flight
from .jobs import Preparer
from .pages import PagePool
from .scheduler import Scheduler, Step
from .sequences import RecordSequence
from .slots import SlotRunner


class PagedRunner(SlotRunner):
    """On a GPU, a step is planned and launched while the one before it runs, and delivered while the next does."""

    def __init__(self, decoder: Decoder, preparer: Preparer, settings: Settings) -> None:
        super().__init__(preparer, settings.target_batch_cost)
        self._decoder = decoder
        self._scheduler = Scheduler(PagePool(decoder.pages), settings.max_batch_size, decoder.limits.rows)
        self._overlaps = uses_kernels(decoder.device)
        # Overlapped, a sequence leaves its slot a step before the feed hears of it.
        self.spare = settings.max_batch_size // 8 if self._overlaps else 0

    def serve(self, feed: Feed) -> None:
        flying: Flight | None = None
        with running_on(self._decoder.device):
            while not feed.stopping:
                self._drop_cancelled(feed)
                for sequence in self._admit(feed):
                    self._scheduler.add(sequence)
                step = self._scheduler.plan(self._budget)
                if not step.chunks and flying is None:
                    feed.wait()
                    continue
                before, flying = flying, self._launch(step, flying, feed) if step.chunks else None
                if before is not None:
                    self._land(before, feed)
                if flying is not None and (flying.holds_up_the_next or not self._overlaps):
                    self._land(flying, feed)
                    flying = None

    def _launch(self, step: Step, before: Flight | None, feed: Feed) -> Flight | None:
        if step.cached_tokens or step.preemptions:
            feed.count(cached_tokens=step.cached_tokens, preemptions=step.preemptions)
        oldest = step.chunks[0].sequence
        assert isinstance(oldest, RecordSequence)
        with self._backing_off(feed, step.tokens, alone=oldest if step.tokens == 1 else None):
            flight = Flight(step, self._decoder, before)
            self._scheduler.advance(step)
            return flight
        return None

    def _land(self, flight: Flight, feed: Feed) -> None:
        self._deliver(feed, flight.sequences, flight.step.tokens, *flight.results())

    def _drop(self, sequence: RecordSequence) -> Entry:
        self._scheduler.remove(sequence)
        return super()._drop(sequence)
