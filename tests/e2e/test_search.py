"""Embeddings and reranking through the `openai` and `cohere` clients, against transformers on tiny checkpoints."""

import base64
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cohere
import httpx
import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from support.images import image_part, noise, saved, text_part
from support.pdfs import numbered, pdf
from support.retrievers import REPRESENT, tiny_retriever
from support.scraping import Scrape
from support.stack import Stack
from support.waiting import eventually
from support.watching import logged
from support.web import web_server

KEY, OTHER_KEY = "sesame", "barley"
TEXTS = ["The capital of France is Paris.", "Cats sleep.", "Ünïcödé 猫 " * 9]
QUERY = "Where is Paris?"
CONTEXT = 512


@contextmanager
def served(name, folders, *flags):
    reference = tiny_retriever(name, folders.mktemp(name))
    flags = ("--api-key", KEY, OTHER_KEY, "--dtype", "float32", "--max-model-len", CONTEXT, *flags)
    with Stack(reference.folder, *flags, "--allowed-media-domains", "127.0.0.1", "--pdf-page-pixels", 128) as stack:
        stack.reference = reference
        stack.client = stack.client.with_options(api_key=KEY)
        yield stack
        assert "Traceback" not in stack.stderr


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    flags = "--runner", "pooling", "--max-reply-mb", 2, "--max-concurrent-requests", 16
    with served("qwen3-vl-embedding", tmp_path_factory, *flags) as stack:
        yield stack


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    limits = "--max-request-mb", 2, "--max-buffered-mb", 8, "--uuid-cache-mb", 0, "--pdf-cache-mb", 0
    with served("qwen3-vl-reranker", tmp_path_factory, *limits) as stack:
        yield stack


def post(stack, path, key=KEY, **body):
    return httpx.post(stack.root + path, json=body, headers={"authorization": f"Bearer {key}"}, timeout=120)


def answer(stack, path, **body):
    response = post(stack, path, **body)
    assert response.is_success, response.text
    return response.json()


def embed(stack, given, **options):
    reply = stack.client.embeddings.create(model=stack.model, input=given, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def scores(stack, **body):
    return [each["score"] for each in answer(stack, "/score", **body)["data"]]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def page(file, number, **fields):
    return {"type": "file", "file": {"file_data": base64.b64encode(file).decode(), "page": number}, **fields}


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_all_four_forms_of_input_match_the_reference_alone_and_in_a_batch(embedder):
    reference = embedder.reference
    expected = [reference.embed(text) for text in TEXTS]
    ids = [reference.inputs(reference.prompt(text))["input_ids"][0].tolist() for text in TEXTS]
    close(embed(embedder, TEXTS), expected)
    close(embed(embedder, TEXTS[0]), expected[:1])
    close(embed(embedder, ids), expected)
    close(embed(embedder, ids[1]), expected[1:2])
    reply = CreateEmbeddingResponse.model_validate(answer(embedder, "/v1/embeddings", input=TEXTS))
    close([each.embedding for each in reply.data], expected)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))


def test_dimensions_an_instruction_and_the_form_of_base64_apply(embedder):
    expected = embedder.reference.embed(QUERY, query=True, instruction="Find a city.", dimensions=16)
    options = {"input_type": "query", "instruction": "Find a city."}
    close(embed(embedder, QUERY, dimensions=16, extra_body=options), [expected])
    options |= {"dimensions": 16, "encoding_format": "base64", "endianness": "big"}
    (item,) = answer(embedder, "/v1/embeddings", input=QUERY, **options)["data"]
    close(np.frombuffer(base64.b64decode(item["embedding"]), ">f4"), expected)
    (item,) = answer(embedder, "/v1/embeddings", input=QUERY, embed_dtype="float16", **options)["data"]
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(item["embedding"]), ">f2"), expected, atol=1e-3)


def test_an_instruction_among_the_templates_variables_reaches_every_form(embedder):
    expected = embedder.reference.embed(QUERY, instruction="Find a city.")
    for options in ({}, {"input_type": "query"}):
        options["chat_template_kwargs"] = {"instruction": "Find a city."}
        close(embed(embedder, [user(text_part(QUERY)), QUERY], extra_body=options), [expected] * 2)


def test_a_picture_gives_one_vector_in_each_form_that_can_hold_it(embedder):
    picture = noise(96, 64)
    expected = embedder.reference.embed(picture, "A caption")
    messages = user(image_part(picture), text_part("A caption"))
    system = {"role": "system", "content": REPRESENT}
    as_in_vllm = {
        "messages": [system, *messages, {"role": "assistant", "content": ""}],
        "continue_final_message": True,
        "add_special_tokens": True,
    }
    for body in ({"messages": messages}, as_in_vllm, {"messages": [system, *messages], "input_type": "document"}):
        reply = embedder.client.post("/embeddings", cast_to=CreateEmbeddingResponse, body=body)
        close([each.embedding for each in reply.data], [expected])
    as_in_jina = {"image": base64.b64encode(saved(picture)).decode(), "text": "A caption"}
    close(embed(embedder, [messages, as_in_jina, {"content": messages[0]["content"]}]), [expected] * 3)


def test_a_video_is_embedded_from_its_frames(embedder):
    def video(*seeds):
        return user({"type": "video", "video": [image_part(noise(64, 64, seed))["image_url"]["url"] for seed in seeds]})

    first, again, other = embed(embedder, [video(1, 2), video(1, 2), video(1, 3)])
    close(first, again)
    assert np.abs(first - other).max() > 1e-3


def test_a_page_of_a_pdf_is_embedded_as_if_it_were_alone(embedder):
    scans = [noise(40, 50, seed) for seed in range(3)]
    whole = pdf(*scans)
    later = [user({"type": "file", "file": {"page": number}, "uuid": "scans"}) for number in (2, 3)]
    vectors = embed(embedder, [user(page(whole, 1, uuid="scans")), *later])
    close(vectors, embed(embedder, [user(page(pdf(scan), None)) for scan in scans]))
    assert np.abs(vectors[0] - vectors[1]).max() > 1e-3
    with pytest.raises(openai.BadRequestError, match=r"Page 4 of the PDF at input\[0\].* the last page is 3"):
        embed(embedder, user(page(whole, 4)))


def test_an_embedder_scores_by_cosine_and_embeds_the_query_once(embedder):
    reference = embedder.reference
    expected = [reference.score(QUERY, text, "Find a city.") for text in TEXTS]
    for queries in (QUERY, [QUERY] * 3):
        before = Scrape(embedder)("foveal_pooled_prompts_total")
        close(scores(embedder, queries=queries, documents=TEXTS, instruction="Find a city."), expected)
        assert Scrape(embedder)("foveal_pooled_prompts_total") - before == 1 + len(TEXTS)


def test_pooling_gives_a_vector_or_one_for_each_token(embedder):
    reference = embedder.reference
    close(answer(embedder, "/pooling", input=QUERY)["data"][0]["data"], reference.embed(QUERY))
    (item,) = answer(embedder, "/pooling", input=QUERY, task="token_embed", use_activation=False)["data"]
    close(item["data"], reference.states(reference.prompt(QUERY)).numpy())
    assert tuple(item["shape"]) == np.shape(item["data"])


def test_a_long_input_is_refused_by_its_place_unless_it_may_be_cut(embedder):
    given = ["Short", "long " * CONTEXT]
    error = post(embedder, "/v1/embeddings", input=given).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    reply = answer(embedder, "/v1/embeddings", input=given[1], truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == CONTEXT


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {}, "input", "either input or messages"),
        ("/v1/embeddings", {"input": []}, "input", "at least 1"),
        ("/v1/embeddings", {"input": ["a", 1.5]}, "input[1]", "An input is a string"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "2048"),
        ("/v1/embeddings", {"input": [[2**30]]}, "input[0]", "Token ids must be"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "dimensions", "1 to 48"),
        ("/v1/embeddings", {"input": [{"image": "AAAA"}]}, "input[0].image", "image at input[0].image"),
        ("/v1/embeddings", {"messages": user({"type": "text"})}, "messages[0].content[0].text", "required"),
        ("/v1/embeddings", {"messages": user(text_part("a")) * 2, "input_type": "query"}, "messages", "one user"),
        ("/v1/embeddings", {"input": "a", "task": "retrieval.query"}, "task", "Set input_type"),
        ("/v1/embeddings", {"input": "a", "padding": "max_length"}, "padding", "do_not_pad"),
        ("/v1/embeddings", {"input": ["a", user(*[image_part("data:;base64,AA")] * 257)]}, "input[1]", "257 images"),
        (
            "/v1/embeddings",
            {"messages": user(text_part("a")), "input_type": "query", "chat_template_kwargs": {"a": 1}},
            "chat_template_kwargs",
            "no input_type",
        ),
        ("/pooling", {"input": [[1] * 500] * 4, "task": "token_embed"}, None, "--max-reply-mb"),
        ("/score", {"queries": ["a", "b"], "documents": ["a"] * 3}, "documents", "2 queries and 3 documents"),
        ("/score", {"text_1": "a", "data_2": "b"}, "queries", "text_1 and text_2"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"title": "b"}]}, "documents[1]", "no text, image"),
        ("/v1/chat/completions", {"messages": user(text_part("a"))}, "model", "Use /v1/embeddings"),
    ],
)
def test_a_refusal_names_its_field_and_comes_before_the_model_runs(embedder, path, body, param, words):
    before = embedder.counters("llm")["steps"]
    response = post(embedder, path, **body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert words in response.json()["error"]["message"]
    assert embedder.counters("llm")["steps"] == before


def test_keys_are_needed_and_share_no_cache(embedder):
    def cached(key):
        usage = answer(embedder, "/v1/embeddings", key=key, input="A secret. " * 8, cache_salt="own")["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert post(embedder, "/v1/embeddings", key="wrong", input="a").status_code == 401
    assert [cached(KEY) > 0, cached(KEY) > 0, cached(OTHER_KEY) > 0] == [False, True, False]


def test_batches_with_more_inputs_than_the_server_admits_are_all_answered_in_order(embedder):
    expected = [embedder.reference.embed(text) for text in TEXTS] * 10
    with ThreadPoolExecutor() as pool:
        for vectors in pool.map(lambda _: embed(embedder, TEXTS * 10), range(2)):
            close(vectors, expected)


def test_a_request_is_logged_and_timed(embedder):
    response = post(embedder, "/v1/embeddings", input=TEXTS)
    message, fields = logged(embedder, response.headers["x-request-id"])
    assert message.endswith("POST /v1/embeddings 200")
    assert int(fields["prompt"]) == response.json()["usage"]["prompt_tokens"]
    assert "prefill;dur=" in response.headers["server-timing"]


def test_a_client_that_leaves_stops_its_batch(embedder):
    def pooled():
        return Scrape(embedder)("foveal_pooled_prompts_total")

    before = pooled()
    body = httpx.Request("POST", embedder.url, json={"input": [[n % 200, n // 200] * 200 for n in range(200)]}).content
    head = f"POST /v1/embeddings HTTP/1.1\r\nhost: 127.0.0.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"
    steps = embedder.counters("llm")["steps"]
    with socket.create_connection(("127.0.0.1", httpx.URL(embedder.root).port)) as connection:
        connection.sendall(head.encode() + body)
        eventually(lambda: embedder.counters("llm")["steps"] > steps)
    eventually(lambda: Scrape(embedder)("foveal_requests_total", route="/v1/embeddings", status="499"))
    eventually(lambda: not embedder.counters("llm")["blocks_in_use"])
    assert pooled() - before < 200


def test_both_of_coheres_clients_get_the_references_ranking(reranker):
    expected = sorted(((reranker.reference.score(QUERY, text), n) for n, text in enumerate(TEXTS)), reverse=True)
    options = {"api_key": KEY, "base_url": reranker.root}
    v1 = cohere.Client(**options).rerank(query=QUERY, documents=[{"text": t} for t in TEXTS], return_documents=True)
    v2 = cohere.ClientV2(**options).rerank(model=reranker.model, query=QUERY, documents=TEXTS, top_n=2)
    for results, best in ((v1.results, expected), (v2.results, expected[:2])):
        assert [each.index for each in results] == [index for _, index in best]
        close([each.relevance_score for each in results], [score for score, _ in best])
    assert [each.document.text for each in v1.results] == [TEXTS[index] for _, index in expected]
    with pytest.raises(cohere.NotFoundError):
        cohere.ClientV2(**options).rerank(model="rerank-v3.5", query=QUERY, documents=TEXTS)


def test_pictures_are_reranked_on_either_side_and_are_not_sent_back(reranker):
    asked, picture = noise(64, 64, 1), noise(96, 64, 2)
    query = {"content": [image_part(asked), text_part(QUERY)]}
    documents = [{"image": image_part(picture)["image_url"]["url"]}, {"content": [image_part(asked)]}, "Paris"]
    reply = answer(reranker, "/rerank", query=query, documents=documents, instruction="Match them.")
    results = sorted(reply["results"], key=lambda each: each["index"])
    expected = [reranker.reference.score([asked, QUERY], each, "Match them.") for each in (picture, asked, "Paris")]
    close([each["relevance_score"] for each in results], expected)
    assert [each["document"] for each in results] == [{"text": None}, {"text": None}, {"text": "Paris"}]
    assert (
        "document" not in answer(reranker, "/v1/rerank", query="a", documents="b", return_documents=False)["results"][0]
    )


def test_score_zips_two_lists_under_each_pair_of_names(reranker):
    expected = [reranker.reference.score(*pair) for pair in zip(TEXTS, TEXTS[::-1], strict=True)]
    for first, second in (("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")):
        data = answer(reranker, "/v1/score", **{first: TEXTS, second: TEXTS[::-1]})["data"]
        close([each["score"] for each in data], expected)


def test_a_reranker_encodes_a_page_once_however_many_queries_it_meets(reranker):
    def work():
        counters = reranker.counters("encoder")
        return np.array([counters["pages_drawn"], counters["tiles_encoded"]])

    document = {"content": [page(numbered(3), 2)]}
    before = work()
    assert len(set(scores(reranker, queries=[f"{n} is what?" for n in range(8)], documents=document))) == 8
    for query in TEXTS:
        answer(reranker, "/v1/rerank", query=query, documents=[document])
    assert list(work() - before) == [1, 1]


def test_pages_are_scored_by_a_server_that_keeps_no_uuid_and_no_pdf(reranker):
    scans = [noise(40, 50, seed) for seed in range(3)]
    later = [{"type": "file", "file": {"page": number}, "uuid": "scans"} for number in (2, 3)]
    documents = [{"content": [part]} for part in (page(pdf(*scans), 1, uuid="scans"), *later)]
    alone = [{"content": [page(pdf(scan), None)]} for scan in scans]
    close(scores(reranker, queries=QUERY, documents=documents), scores(reranker, queries=QUERY, documents=alone))


LARGE_PICTURE = {"type": "image_url", "image_url": image_part(noise(400, 400))["image_url"], "uuid": "large"}


@pytest.mark.parametrize(
    ("query", "documents", "words"),
    [
        ("long " * 100_000, ["a"] * 20, "--max-buffered-mb"),  # Its text is too much to send to the renderer so often.
        ("long " * 100, ["a"] * 600, "--max-buffered-mb"),  # Its tokens are too many to hold so often.
        ("a", {"content": [LARGE_PICTURE, *[{"type": "image_url", "uuid": "large"}] * 9]}, "4 MiB (--max-request-mb"),
    ],
    ids=["text", "tokens", "media"],
)
def test_a_small_request_that_repeats_something_large_is_refused(reranker, query, documents, words):
    before = reranker.counters("llm")["steps"]
    response = post(reranker, "/v1/rerank", query=query, documents=documents, truncate_prompt_tokens=-1)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
    assert reranker.counters("llm")["steps"] == before


def test_a_url_that_many_documents_give_is_fetched_once(reranker):
    picture, fetches = noise(64, 64, 7), []

    def serve(handler):
        fetches.append(handler.path)
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write(saved(picture))

    with web_server({"/page": serve}) as port:
        actual = scores(reranker, queries=TEXTS, documents=[{"image": f"http://127.0.0.1:{port}/page"}] * 3)
    close(actual, [reranker.reference.score(text, picture) for text in TEXTS])
    assert len(fetches) == 1


def test_each_model_says_its_kind_and_the_routes_that_it_serves(embedder, reranker):
    assert [stack.client.models.list().data[0].kind for stack in (embedder, reranker)] == ["embedding", "reranker"]
    with pytest.raises(openai.BadRequestError, match=r"is a reranker.* Use /v1/rerank or /score"):
        embed(reranker, QUERY)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["colqwen2", "colsmol"])
def test_late_interaction_gives_a_vector_for_each_token_and_ranks_by_maxsim(name, tmp_path_factory):
    pictures = [noise(84, 56, seed) for seed in range(2)]
    documents = [{"content": [image_part(picture)]} for picture in pictures]
    with served(name, tmp_path_factory, *(("--max-model-len", 2048) if name == "colsmol" else ())) as stack:
        reference = stack.reference
        assert stack.client.models.list().data[0].kind == "late_interaction"
        (item,) = answer(stack, "/pooling", input=QUERY, input_type="query")["data"]
        close(item["data"], reference.embed(QUERY, query=True))
        items = answer(stack, "/pooling", input=documents, encoding_format="base64")["data"]
        for item, picture in zip(items, pictures, strict=True):
            close(np.frombuffer(base64.b64decode(item["data"]), "<f4").reshape(item["shape"]), reference.embed(picture))
        close(scores(stack, queries=QUERY, documents=documents), [reference.score(QUERY, each) for each in pictures])
        with pytest.raises(openai.BadRequestError, match="Use /pooling"):
            embed(stack, QUERY)
