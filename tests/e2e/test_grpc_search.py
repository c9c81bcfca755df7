"""The gateway's Embed and Score over gRPC, against transformers on tiny checkpoints."""

import re
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import torch.nn.functional as F
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from foveal.services.gateway.dialects.grpc import search
from foveal.services.gateway.pooling_request import Pooled
from foveal.services.gateway.request import MAX_INPUTS
from foveal.settings import MIB
from foveal.v1 import search_pb2_grpc
from foveal.v1.search_pb2 import EmbedRequest, ScoreRequest
from support.images import noise, saved
from support.pdfs import pdf
from support.retrievers import tiny_retriever
from support.stack import Stack

KEY = [("authorization", "Bearer sesame")]
QUERY, TEXT = "Where is Paris?", "The capital of France is Paris."
WIDE, TALL = noise(128, 64), noise(64, 96, seed=1)
INVALID = grpc.StatusCode.INVALID_ARGUMENT


@contextmanager
def served(name, folders):
    reference = tiny_retriever(name, folders.mktemp(name))
    limits = ("--max-model-len", 512, "--pdf-page-pixels", 128, "--max-request-mb", 8)
    with Stack(reference.folder, "--api-key", "sesame", "--dtype", "float32", *limits) as stack:
        stack.reference = reference
        stack.search = search_pb2_grpc.SearchServiceStub(stack.channel("gateway"))
        yield stack
        assert "Traceback" not in stack.stderr


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with served("qwen3-vl-embedding", tmp_path_factory) as stack:
        yield stack


def given(*parts, **fields):
    return {"parts": [{"text" if isinstance(part, str) else "media_index": part} for part in parts], **fields}


def files(*items):
    return [{"modality": "MODALITY_IMAGE", "file": x if isinstance(x, bytes) else saved(x)} for x in items]


def embed(stack, *inputs, metadata=KEY, **fields):
    return list(stack.search.Embed(EmbedRequest(inputs=inputs, **fields), metadata=metadata, timeout=120))


def score(stack, metadata=KEY, **fields):
    return stack.search.Score(ScoreRequest(**fields), metadata=metadata, timeout=120)


def rows(responses):
    return np.concatenate([np.frombuffer(x.vectors.data, "<f4").reshape(x.vectors.shape) for x in responses])


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def check_scores(stack):
    response = score(
        stack, queries=[given(QUERY)], documents=[given(1), given(TEXT), given(0)], media=files(WIDE, TALL)
    )
    assert_close(list(response.scores), [stack.reference.score(QUERY, each) for each in (TALL, TEXT, WIDE)])
    return response


def test_embed_equals_transformers_for_inputs_that_share_items(stack):
    reference = stack.reference
    ids = reference.inputs(reference.prompt(TEXT))["input_ids"][0].tolist()
    responses = embed(stack, given(TEXT), given(1), given(1, 0, "Hi"), {"token_ids": ids}, media=files(WIDE, TALL))
    assert [each.index for each in responses] == [0, 1, 2, 3]
    assert_close(rows(responses), [reference.embed(*parts) for parts in ([TEXT], [TALL], [TALL, WIDE, "Hi"], [TEXT])])
    (again,) = embed(stack, given(TEXT))
    assert again.prompt_tokens == len(ids) > again.cached_tokens > 0
    assert embed(stack, given(TEXT), options={"cache_salt": "new"})[0].cached_tokens == 0


def test_the_options_reach_the_model(stack):
    reference = stack.reference
    options = {"instruction": "Find it.", "dimensions": 16, "max_query_tokens": 3, "truncate_left": True}
    responses = embed(stack, given("123456"), role="INPUT_ROLE_QUERY", options=options)
    assert_close(rows(responses), [reference.embed("456", instruction="Find it.", dimensions=16)])
    states = reference.states(reference.prompt(TEXT))
    assert_close(rows(embed(stack, given(TEXT), every_token=True)), F.normalize(states, dim=-1))
    assert_close(rows(embed(stack, given(TEXT), options={"use_activation": False})), states[-1:])
    assert embed(stack, given("x" * 600), options={"truncate_prompt_tokens": -1})[0].prompt_tokens == 512


def test_score_equals_transformers_and_counts_the_query_once(stack):
    alone = embed(stack, given(QUERY), given(1), given(TEXT), given(0), media=files(WIDE, TALL))
    assert check_scores(stack).prompt_tokens == sum(each.prompt_tokens for each in alone)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3-vl-reranker", "colsmol"])
def test_a_reranker_and_a_late_interaction_model_score_as_transformers(name, tmp_path_factory):
    with served(name, tmp_path_factory) as stack:
        check_scores(stack)
        if name == "colsmol":
            assert_close(rows(embed(stack, given(0), media=files(WIDE))), stack.reference.embed(WIDE))


def test_the_code_on_the_grpc_page_embeds_and_scores_pages_of_one_pdf(stack, tmp_path, monkeypatch, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/grpc.md").read_text(), re.DOTALL)
    (tmp_path / "manual.pdf").write_bytes(pdf(WIDE, TALL))
    monkeypatch.chdir(tmp_path)
    keyed = SimpleNamespace(**{name: partial(call, metadata=KEY) for name, call in vars(stack.search).items()})
    monkeypatch.setattr(grpc, "insecure_channel", lambda _: None)
    monkeypatch.setattr(search_pb2_grpc, "SearchServiceStub", lambda _: keyed)
    exec(code, names := {})
    *shapes, scores = capsys.readouterr().out.splitlines()
    assert shapes == ["0 (1, 48)", "1 (1, 48)"]
    pages = rows(embed(stack, given(0), given(1), media=files(pdf(WIDE), pdf(TALL))))
    assert_close(names["vectors"], pages[1:])
    expected = pages @ stack.reference.embed("How long does the battery last?")
    assert_close([float(each) for each in scores.strip("[]").split(",")], expected)


def test_a_large_batch_is_not_measured_as_one_prompt(stack):
    file = saved(WIDE) + bytes(5 * MIB)  # The gateway measures a message of this size before it parses it.
    texts = [given("x" * 300)] * 40
    assert len(embed(stack, given(0), *texts, media=files(file))) == 41


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        (lambda s: embed(s, given("Hi"), metadata=()), grpc.StatusCode.UNAUTHENTICATED, "key"),
        (lambda s: score(s, metadata=[("x-api-key", "wrong")]), grpc.StatusCode.UNAUTHENTICATED, "key"),
        (lambda s: embed(s, given("Hi"), model="another"), grpc.StatusCode.NOT_FOUND, "another"),
        (lambda s: embed(s, given(0), media=files(bytes(8 * MIB))), grpc.StatusCode.RESOURCE_EXHAUSTED, "8 MiB"),
        (lambda s: embed(s), INVALID, "`inputs` is empty"),
        (lambda s: embed(s, {}), INVALID, r"inputs\[0\] needs either"),
        (lambda s: embed(s, given("Hi", token_ids=[1])), INVALID, "needs either"),
        (lambda s: embed(s, {"token_ids": [10**6]}), INVALID, "Token ids must be between"),
        (lambda s: embed(s, *[given("Hi")] * (MAX_INPUTS + 1)), INVALID, f"more than {MAX_INPUTS} inputs"),
        (lambda s: embed(s, *[given(*"0123456789")] * 1001), INVALID, "more than 10000 parts"),
        (lambda s: embed(s, given("x" * 600)), INVALID, "512"),
        (lambda s: embed(s, given(1), media=files(WIDE)), INVALID, r"refers to media\[1\]"),
        (lambda s: embed(s, given("Hi"), media=files(WIDE)), INVALID, "in no input"),
        (lambda s: embed(s, given(0), media=files(b"junk")), INVALID, r"media\[0\]"),
        (lambda s: embed(s, given("Hi", page=1)), INVALID, "exactly one item"),
        (lambda s: embed(s, given(0, page=2), media=files(pdf("One"))), INVALID, "last page is 1"),
        (lambda s: embed(s, given("Hi"), role=7), INVALID, "InputRole"),
        (lambda s: embed(s, given("Hi"), options={"dimensions": 0}), INVALID, "dimensions"),
        (lambda s: embed(s, given("Hi"), options={"truncate_prompt_tokens": -2}), INVALID, "-1"),
        (lambda s: embed(s, given("Hi"), options={"processor_options": "["}), INVALID, "JSON object"),
        (lambda s: score(s, queries=[given("Hi")]), INVALID, "`documents` is empty"),
        (lambda s: score(s, queries=[given("a")] * 2, documents=[given("b")] * 3), INVALID, "2 queries and 3"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(stack, call, code, message):
    with pytest.raises(grpc.RpcError) as refusal:
        call(stack)
    assert refusal.value.code() is code
    assert re.search(message, refusal.value.details())


def test_reflection_lists_the_service(stack):
    assert "foveal.v1.SearchService" in ProtoReflectionDescriptorDatabase(stack.channel("gateway")).get_services()


def test_a_large_matrix_comes_in_messages_that_a_default_client_takes():
    values = np.random.default_rng(0).random((1100, 1024), np.float32)
    pieces = list(search._pieces(3, Pooled(values, (1, 2), 0)))
    assert [(each.index, each.vectors.shape[0]) for each in pieces] == [(3, 256)] * 4 + [(3, 76)]
    assert np.array_equal(rows(pieces), values)
