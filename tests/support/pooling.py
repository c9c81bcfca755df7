"""Driving an engine that pools, one step at a time."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from foveal.checkpoint.pooling import PoolingFlags
from foveal.kernels.reference import Kernels
from foveal.records import GenerateRequest, PoolingParams, Prompt
from foveal.services.llm.engine import Engine
from foveal.settings import Settings


def pooled_as(checkpoint, pooling_type):
    """A chat model, served as --pooler-config would have it."""
    flags = PoolingFlags("pooling", "auto", {"pooling_type": pooling_type}, {"is_matryoshka": True})
    return replace(checkpoint, pooling_flags=flags)


def pooling_request(token_ids, **params):
    return GenerateRequest(Prompt(tuple(token_ids)), pooling=PoolingParams(**params))


def rows_of(response):
    return np.frombuffer(response.pooled.data, np.float32).reshape(response.pooled.shape)


@contextmanager
def as_on_a_gpu(queued=True):
    """Steps are planned ahead."""
    with patch.object(Kernels, "queued", queued):
        yield


class Pooled:
    """An engine whose embeddings arrive a few at a time, between steps. `encode` gives an item's."""

    def __init__(self, checkpoint, encode=None, **settings):
        defaults = {"device": "cpu", "dtype": "float32", "kv_cache_mb": 4, "max_num_seqs": 8, "one_process": True}
        self.engine = Engine(checkpoint, Settings("", **defaults | {"max_model_len": 512} | settings), self._fetch)
        self.scheduler = self.engine.scheduler
        self.fetches = 0
        self._encode = encode
        self._pieces = []

    def _fetch(self, sequence, fetch):
        self.fetches += 1
        embeddings = self._encode(sequence.request.media[fetch.span.media_index], fetch.span.plan)
        self._pieces += [(fetch, piece) for piece in embeddings[fetch.start :].split(len(embeddings) // 3 + 1)]

    def run(self, requests, after_step=lambda: None):
        """Each request's rows, or its error, or None if it was removed. They all arrive at once."""
        results = dict.fromkeys(map(self.engine.prepare, requests))
        for sequence in results:
            self.scheduler.add(sequence)
        while (step := self.engine.step()) is not None or self._pieces:
            for sequence, output in step or ():
                assert results[sequence] is None
                results[sequence] = output if isinstance(output, Exception) else rows_of(output)
            if self._pieces:
                self.engine.deliver(*self._pieces.pop(0))
            after_step()
        self.scheduler.pool.check([])
        if self.engine.cache_layout.states:
            self.scheduler.cache.states.pool.check([])
        self.cached = [sequence.cached_tokens for sequence in results]
        return list(results.values())

    def run_preempted(self, requests):
        """Each prompt is preempted once, if a step leaves it partly computed."""
        before = self.scheduler.preemptions

        def preempt():
            for sequence in [s for s in self.scheduler.running if s.computed and not s.preempted]:
                self.scheduler._preempt(sequence)

        results = self.run(requests, preempt)
        assert self.scheduler.preemptions > before
        return results


def assert_close(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, np.atleast_2d(np.asarray(wanted, np.float32)), rtol=0, atol=1e-4, strict=True)


def salted(requests, salt):
    """The same requests, sharing nothing in the prefix cache with any other."""
    return [replace(request, cache_scope=f"{salt} {index}".encode()) for index, request in enumerate(requests)]
