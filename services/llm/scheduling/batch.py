"""What the scheduler plans for a step. Pure Python, with no tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from foveal.services.llm.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool = True  # Whether it ends with the sequence's last token, so that the step gives the next.
    draft: tuple[int, ...] = ()  # Speculated tokens after `end`, which are computed too.

    @property
    def outputs(self) -> int:
        """How many of its last hidden states the head needs."""
        if self.sequence.needs_every_state:
            return self.end - self.start
        return 1 + len(self.draft) if self.samples else 0


@dataclass(eq=False, slots=True)
class Streams:
    """The sequences that decode one token each in a step.

    Steps share one of these for as long as their streams are the same, and none has lost its blocks. So what depends
    only on the streams is worked out once, and kept here. The scheduler never looks inside that.
    """

    sequences: list[Sequence] = field(default_factory=list)
    inputs: Any = None  # The runner's `StreamInputs`.
    sampling: Any = None  # The head's `SamplingPlan`, for a step with no other rows.


@dataclass(frozen=True, slots=True)
class ScheduledBatch:
    """A step's rows are those of its streams, and then those of its chunks. Iterating gives all of them as chunks."""

    streams: Streams
    ends: list[int]  # Each stream's length. The step computes the last of those tokens.
    chunks: list[Chunk]  # Of prompts, and of streams that have a draft.
    repeats: bool = False  # Whether it and the step before have the same streams, and no chunks.

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "ScheduledBatch":
        return cls(Streams(), [], chunks)

    def __len__(self) -> int:
        return len(self.ends) + len(self.chunks)

    def __iter__(self) -> Iterator[Chunk]:
        for sequence, end in zip(self.streams.sequences, self.ends, strict=True):
            yield Chunk(sequence, end - 1, end)
        yield from self.chunks

    @property
    def sampling(self) -> list[Sequence]:
        """The sequences that get a token."""
        return self.streams.sequences + [chunk.sequence for chunk in self.chunks if chunk.samples]

    @property
    def output_owners(self) -> list[Sequence]:
        """The sequence of each hidden state that the head needs."""
        return self.streams.sequences + [chunk.sequence for chunk in self.chunks for _ in range(chunk.outputs)]

    def only(self, keep: Callable[[Sequence], bool]) -> "ScheduledBatch":
        streams = self.streams.sequences
        kept = [row for row, sequence in enumerate(streams) if keep(sequence)]
        chunks = [chunk for chunk in self.chunks if keep(chunk.sequence)]
        return ScheduledBatch(Streams([streams[row] for row in kept]), [self.ends[row] for row in kept], chunks)
