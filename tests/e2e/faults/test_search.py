"""Search on two LLMs and two encoders: its use of them, its traces, and the loss of one of each."""

import base64
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from foveal.v1.search_pb2 import ScoreRequest
from foveal.v1.search_pb2_grpc import SearchServiceStub
from support.collector import Collector
from support.images import image_part, noise
from support.pdfs import pdf
from support.retrievers import tiny_retriever
from support.scraping import Scrape
from support.stack import Stack
from support.waiting import eventually
from support.watching import PARENT, new_trace

PAGES = 40
FILE = base64.b64encode(pdf(*(noise(40, 50, seed) for seed in range(PAGES)))).decode()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tiny_retriever("qwen3-vl-embedding", tmp_path_factory.mktemp("embedder")).folder
    flags = "--dtype", "float32", "--max-model-len", 512, "--pdf-page-pixels", 128, "--encoders", 2, "--llms", 2
    with Collector() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoints["grpc"], "OTEL_BSP_SCHEDULE_DELAY": "20"}
        with Stack(folder, *flags, env=os.environ | env | {"OMP_NUM_THREADS": "1"}) as stack:
            stack.collector = collector
            eventually(lambda: [Scrape(stack)("foveal_replicas", role=role) for role in ("gateway", "llm")] == [5, 4])
            yield stack


def counters(stack, role, name):
    return np.array([stack.counters(role, replica)[name] for replica in range(2)])


def embed_pages(stack, salt):
    files = [{"page": 1, "file_data": FILE}, *({"page": number} for number in range(2, PAGES + 1))]
    given = [{"content": [{"type": "file", "uuid": "scans", "file": file}]} for file in files]
    reply = stack.client.embeddings.create(model=stack.model, input=given, extra_body={"cache_salt": salt})
    return np.array([each.embedding for each in reply.data])


def test_an_embedding_is_one_trace_through_four_services(stack):
    trace, headers = new_trace()
    body = {"input": ["A confidential text", {"content": [image_part(noise(64, 64))]}]}
    usage = httpx.post(f"{stack.url}/embeddings", json=body, headers=headers, timeout=120).json()["usage"]
    first = stack.collector.span(trace, "gateway", "POST /v1/embeddings")
    assert first.parent == PARENT
    assert first.attributes["gen_ai.operation.name"] == "embeddings"
    assert first.attributes["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]

    def served():
        return sorted(span.role for span in stack.collector.trace(trace) if span.kind == "SERVER")

    eventually(lambda: served() == ["encoder", "gateway", "llm", "llm", "renderer", "renderer"])
    assert not [span for span in stack.collector.trace(trace) if span.failed]
    assert b"confidential" not in stack.collector.bytes


def test_a_score_over_grpc_continues_its_trace(stack):
    trace, metadata = new_trace()
    request = ScoreRequest(queries=[{"parts": [{"text": "Which?"}]}], documents=[{"parts": [{"text": "This."}]}])
    reply = SearchServiceStub(stack.channel("gateway")).Score(request, metadata=[*metadata.items()], timeout=120)
    first = stack.collector.span(trace, "gateway", "foveal.v1.SearchService/Score")
    assert (first.parent, first.attributes["gen_ai.operation.name"]) == (PARENT, "rerank")
    assert first.attributes["gen_ai.usage.input_tokens"] == reply.prompt_tokens
    stack.collector.span(trace, "llm", "foveal.v1.LlmService/Generate")


def test_a_pdfs_pages_use_every_replica_and_outlive_an_llm_and_the_encoder_that_has_the_file(stack):
    steps = counters(stack, "llm", "steps")
    expected = embed_pages(stack, "undisturbed")
    assert len(np.unique(expected.round(3), axis=0)) == PAGES
    assert all(counters(stack, "llm", "steps") > steps)
    drawn = counters(stack, "encoder", "pages_drawn")
    assert all(drawn)
    assert drawn.sum() == PAGES

    llms, encoders = stack.replicas("llm"), stack.replicas("encoder")
    cached = counters(stack, "encoder", "memory_bytes")
    with ThreadPoolExecutor() as threads:
        for llm in llms:  # No page is asked for until it is known which encoder listed them.
            llm.suspend()
        asking = threads.submit(embed_pages, stack, "disturbed")
        (holder,) = eventually(lambda: np.flatnonzero(counters(stack, "encoder", "memory_bytes") > cached).tolist())
        encoders[holder].suspend()
        llms[1].resume()
        eventually(lambda: stack.counters("encoder", 1 - holder)["pages_drawn"] > drawn[1 - holder])
        assert not asking.done()
        llms[0].kill()
        encoders[holder].kill()
        np.testing.assert_allclose(asking.result(), expected, atol=1e-4, rtol=0)
    assert all(Scrape(stack)("foveal_calls_lost_total", peer=peer) for peer in ("llm", "encoder"))
    eventually(lambda: not stack.counters("llm", 1)["blocks_in_use"])
    assert "Traceback" not in stack.stderr
