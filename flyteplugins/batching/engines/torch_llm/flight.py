"""A step from its launch until its results reach the host."""

import torch

from .decoder import Decoder
from .layout import Layout, to_device
from .sampling import sample
from .scheduler import Step
from .sequences import Generation, RecordSequence, Scoring


class Flight:
    """Building one starts the step, and on a GPU does not wait for it. If that fails, it can be tried again."""

    def __init__(self, step: Step, decoder: Decoder, before: "Flight | None") -> None:
        self.step = step
        self.sequences: list[RecordSequence] = []
        self._generations: list[Generation] = []
        self._scorings: list[tuple[Scoring, int]] = []
        sampled_rows, positions, scored_rows, targets, row = [], [], [], [], 0
        for sequence, _, end, reads in step.chunks:
            assert isinstance(sequence, RecordSequence)
            self.sequences.append(sequence)
            if isinstance(sequence, Generation) and reads:
                sequence.row = len(self._generations)
                self._generations.append(sequence)
                sampled_rows.append(row)
                positions.append(end)
            elif isinstance(sequence, Scoring):
                for read in range(reads):
                    for option, token in sequence.targets(end - reads + read):
                        self._scorings.append((sequence, option))
                        scored_rows.append(row + read)
                        targets.append(token)
            row += reads

        device = decoder.device
        logits = decoder.logits(Layout(step.chunks), before.tokens if before else None, self.sequences[0].adapted)
        logprobs = torch.empty(0)
        if self._scorings:
            logprobs = logits.float().log_softmax(-1)[to_device(scored_rows, device), to_device(targets, device)]
            logits = logits[to_device(sampled_rows, device)]
        self.tokens: torch.Tensor = sample(logits, [sequence.sampler for sequence in self._generations], positions)
        on_gpu = device.type == "cuda"
        self._on_host = self.tokens.to("cpu", non_blocking=on_gpu), logprobs.to("cpu", non_blocking=on_gpu)
        self._landed = torch.cuda.current_stream().record_event() if on_gpu else None

    @property
    def holds_up_the_next(self) -> bool:
        return any(sequence.sampler.needs_tokens for sequence in self._generations)

    def results(self) -> tuple[list[tuple[Generation, int]], list[tuple[Scoring, int, float]]]:
        """Wait for the new tokens, and for the log-probabilities of the options' tokens."""
        if self._landed is not None:
            self._landed.synchronize()
        tokens, logprobs = (tensor.tolist() for tensor in self._on_host)
        scores = [(*target, logprob) for target, logprob in zip(self._scorings, logprobs, strict=True)]
        return list(zip(self._generations, tokens, strict=True)), scores
