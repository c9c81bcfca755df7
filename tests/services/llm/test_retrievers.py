"""The engine's vectors and scores for each published kind of retriever, against transformers."""

from dataclasses import replace

import pytest

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import Kind, PoolingFlags
from foveal.families import Family
from foveal.records import (
    EncodeRequest,
    GenerateRequest,
    Part,
    PoolingParams,
    Prompt,
    RenderRequest,
    Retrieval,
    Sampling,
    item_id,
)
from foveal.services.encoder.decoding.content import content_of
from foveal.services.renderer.renderer import Renderer
from support.batches import weights_of
from support.images import media, noise
from support.pooling import Pooled, as_on_a_gpu, assert_close, rows_of, salted
from support.retrievers import NAMES, tiny_retriever

QUERY = "Which page shows the harbour at night?"
TEXTS = ["Boats.", "The harbour is lit by forty lamps, and the ferry leaves it every hour until midnight. " * 2]
PICTURES = [noise(96, 64), noise(130, 200)]


class Case:
    """A request for each text and picture that the model takes, and the reference's answer to it."""

    def __init__(self, name, folder):
        retriever = tiny_retriever(name, folder)
        self.checkpoint = Checkpoint.find(str(retriever.folder))
        self._renderer = Renderer(self.checkpoint)
        self._tower = Family.of(self.checkpoint).tower(weights_of(self.checkpoint))
        self._embeddings = {}
        documents = TEXTS + (PICTURES if self._tower else [])
        self.pictures = len(documents) - len(TEXTS)
        if self.checkpoint.pooling.kind is Kind.SCORE:
            self.requests = [self._request(each, "document", query=(Part(QUERY),)) for each in documents]
            self.expected = [retriever.score(QUERY, each) for each in documents]
        else:
            if self.checkpoint.pooling.kind is Kind.TOKENS:  # Their documents are pages, and any text is a query.
                documents = PICTURES
            queries = [QUERY, TEXTS[1]]
            self.requests = [self._request(each, "query") for each in queries]
            self.requests += [self._request(each, "document") for each in documents]
            self.expected = [retriever.embed(each, query=True) for each in queries]
            self.expected += [retriever.embed(each) for each in documents]

    def _request(self, content, role, **others):
        part, items = (Part(content), ()) if isinstance(content, str) else (Part(media_index=0), (media(content),))
        rendered = self._renderer.render(RenderRequest(retrieval=Retrieval(**{role: (part,)}, **others), media=items))
        return GenerateRequest(rendered.prompt, items, pooling=PoolingParams())

    def _encode(self, item, plan):
        if (key := item_id(item, plan)) not in self._embeddings:
            self._embeddings[key] = self._tower.forward(self._tower.tiles(content_of(EncodeRequest(item, plan)), plan))
        return self._embeddings[key]

    def serve(self, step_tokens):
        return Pooled(self.checkpoint, self._encode, max_num_batched_tokens=step_tokens, max_model_len=1024)


@pytest.fixture(scope="module", params=NAMES)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


def test_results_match_alone_and_in_a_batch(case):
    server = case.serve(1024)
    assert_close([server.run([each])[0] for each in salted(case.requests, "alone")], case.expected)
    assert_close(server.run(case.requests), case.expected)


@pytest.mark.parametrize("queued", [False, True], ids=["CPU's path", "GPU's path"])
def test_results_match_in_chunks_and_after_preemption(case, queued):
    with as_on_a_gpu(queued):
        server = case.serve(19)
        assert_close(server.run(case.requests), case.expected)
        assert_close(server.run_preempted(salted(case.requests, "preempted")), case.expected)


def test_a_repeated_input_comes_from_the_prefix_cache_unless_every_token_is_pooled(case):
    server = case.serve(1024)
    server.run(case.requests)
    assert server.fetches == case.pictures
    assert_close(server.run(case.requests), case.expected)
    if case.checkpoint.pooling.kind is Kind.TOKENS:
        assert (any(server.cached), server.fetches) == (False, 2 * case.pictures)
    else:
        assert (server.cached[-1] > 0, server.fetches) == (True, case.pictures)


@pytest.mark.parametrize("case", ["qwen3-reranker", "qwen3-vl-embedding", "colqwen2"], indirect=True)
@pytest.mark.parametrize("queued", [False, True], ids=["CPU's path", "GPU's path"])
def test_a_retriever_also_generates_as_a_chat_model_does_in_the_same_steps(case, queued):
    def run(checkpoint, requests):
        engine = Pooled(checkpoint, max_num_batched_tokens=19, max_model_len=1024).engine
        outputs = {engine.prepare(request): [] for request in requests}
        for sequence in outputs:
            engine.scheduler.add(sequence)
        while (step := engine.step()) is not None:
            for sequence, output in step:
                outputs[sequence] += [rows_of(output)] if output.pooled else output.token_ids
        return list(outputs.values())

    chat = GenerateRequest(Prompt((5, 9, 7)), sampling=Sampling(temperature=0, max_tokens=30))
    with as_on_a_gpu(queued):
        tokens, *results = run(case.checkpoint, [chat, *case.requests[:2]])  # Those of text.
        assert [tokens] == run(replace(case.checkpoint, pooling_flags=PoolingFlags("generate")), [chat])
    assert len(tokens) == 30
    assert_close([rows for (rows,) in results], case.expected[:2])
