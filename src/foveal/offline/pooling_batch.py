"""Feeding a long list of inputs or pairs to the gateway's `Pooler`, in groups, with a bounded number in flight."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from foveal.errors import FovealError
from foveal.offline.batch import WINDOW_BYTES, media_bytes
from foveal.offline.runtime import LocalServices, Runtime, TaskSet
from foveal.records import Media
from foveal.services.gateway.pooling import Pooler
from foveal.services.gateway.pooling_request import Input, PoolingRequest, Results
from foveal.settings import Settings

T = TypeVar("T")
Row = tuple[Input, ...]  # What gives one result: an input, or a query and a document.
Work = Callable[[Pooler, list[Row]], Awaitable[Results[T]]]

_GROUP_ROWS = 16  # A group reads a PDF once and embeds a query once. The progress bar moves as groups end.
_GROUP_BYTES = WINDOW_BYTES // 8


@dataclass(slots=True)
class RowGroup:
    """Consecutive rows with the same options, which one `Pooler` runs."""

    options: PoolingRequest
    rows: list[Row] = field(default_factory=list)

    @property
    def media(self) -> list[Media]:
        return [item for row in self.rows for given in row for item in given.media]

    @property
    def size(self) -> int:
        """The bytes of its media. A file that several items share counts once."""
        return sum({id(item.file or item): media_bytes(item) for item in self.media}.values())


def run_rows(
    runtime: Runtime,
    rows: Iterable[tuple[Row, PoolingRequest]],
    work: Work[T],
    settings: Settings,
    progress: Callable[[int], object],
) -> list[T]:
    """Return each row's result, in order. This runs on the caller's thread, and reads `rows` only as there is room."""
    calls = TaskSet[list[T]](runtime)
    running: dict[int, RowGroup] = {}
    results: dict[int, list[T]] = {}

    def is_full() -> bool:
        # A second group is always let in, so that the engine has work while the first one's last rows end.
        has_enough = sum(len(group.rows) for group in running.values()) >= 2 * settings.max_num_seqs
        return (has_enough and len(running) > 1) or sum(group.size for group in running.values()) >= WINDOW_BYTES

    def collect() -> None:
        index, result = calls.next()
        group = running.pop(index)
        if isinstance(result, FovealError) and any(each.origin == result.param for row in group.rows for each in row):
            result.add_note(f"This is {result.param}.")
        if isinstance(result, Exception):
            raise result
        results[index] = result
        progress(len(result))

    with closing(calls):  # After an error or Ctrl-C, the engine is left idle and ready for the next call.
        for index, group in enumerate(_groups(rows)):
            # An item that is only a uuid waits for the earlier groups, because one of them may bring its content.
            must_wait = any(item.uuid and not media_bytes(item) for item in group.media)
            while running and (must_wait or calls.any_ended or is_full()):
                collect()
            running[index] = group
            calls.start(index, partial(_run, work, group))
        while running:
            collect()
    return [result for index in range(len(results)) for result in results[index]]


async def _run(work: Work[T], group: RowGroup, services: LocalServices) -> list[T]:
    return (await work(Pooler(services.pipeline, group.options), group.rows)).items


def _groups(rows: Iterable[tuple[Row, PoolingRequest]]) -> Iterator[RowGroup]:
    group = None
    for row, options in rows:
        if group and (options != group.options or len(group.rows) >= _GROUP_ROWS or group.size >= _GROUP_BYTES):
            yield group
            group = None
        group = group or RowGroup(options)
        group.rows.append(row)
    if group:
        yield group
