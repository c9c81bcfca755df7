import json
import shutil
import time
from functools import cache, partial
from unittest.mock import Mock

import numpy as np
import pytest
import transformers

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import PoolingFlags
from foveal.errors import ContextTooLong, InvalidRequest, StartupError
from foveal.records import Chat, Header, Media, Message, Modality, Part, RenderRequest, Retrieval
from foveal.rpc import wire
from foveal.services.renderer.renderer import Renderer
from foveal.services.renderer.service import _fingerprint
from foveal.settings import Settings
from foveal.v1 import renderer_pb2
from support.chats import for_renderer, for_transformers
from support.images import media, noise
from support.retrievers import NAMES, REPRESENT, tiny_retriever

A, B = noise(90, 60), noise(60, 150)
RERANKERS = [name for name in NAMES if "reranker" in name]
PROMPT_FILES = ("additional_chat_templates", "sentence_bert_config.json", "config_sentence_transformers.json")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives a retriever and its renderer by name."""

    @cache
    def build(name):
        retriever = tiny_retriever(name, tmp_path_factory.mktemp(name))
        return retriever, Renderer(Checkpoint.find(str(retriever.folder)))

    return build


def request_for(max_model_len=0, **fields):
    """`input`, `query` and `document` are a text, a picture or an item, or a list of them."""
    items = []

    def part(content):
        if isinstance(content, str):
            return Part(content)
        items.append(content if isinstance(content, Media) else media(content))
        return Part(media_index=len(items) - 1)

    for name in ("input", "query", "document"):
        if name in fields:
            fields[name] = tuple(map(part, fields[name] if isinstance(fields[name], list) else [fields[name]]))
    return RenderRequest(retrieval=Retrieval(**fields), media=tuple(items), max_model_len=max_model_len)


def ids(renderer, **fields):
    return list(renderer.render(request_for(**fields)).prompt.token_ids)


def chat_ids(renderer, turns, options=None, **fields):
    request = for_renderer(turns, **{"add_generation_prompt": False} | (options or {}))
    request = RenderRequest(retrieval=Retrieval(chat=request.chat, **fields), media=request.media)
    return list(renderer.render(request).prompt.token_ids)


def expected(retriever, text, *images):
    return retriever.inputs(text, images)["input_ids"][0].tolist()


def copy_of(checkpoint, folder, without=(), **flags):
    shutil.copytree(checkpoint.folder, folder, ignore=shutil.ignore_patterns(*without))
    return Checkpoint.find(str(folder), pooling_flags=PoolingFlags(**flags))


def check_embedder(retriever, renderer):
    for text in ("What is a fovea?", " two\nlines é "):
        assert ids(renderer, query=text) == expected(retriever, retriever.prompt(text, query=True))
        assert ids(renderer, document=text) == expected(retriever, retriever.prompt(text))
        is_late = retriever.name.startswith("col")
        assert ids(renderer, input=text) == expected(retriever, retriever.prompt(text, query=is_late))
    if renderer.prompter.placeholders:
        assert ids(renderer, document=A) == ids(renderer, input=A) == expected(retriever, retriever.prompt(A), A)


def check_reranker(retriever, renderer):
    for instruction in (None, "Find the answer"):
        text = retriever.pair_prompt("Why?", "Because.", instruction)
        assert ids(renderer, query="Why?", document="Because.", instruction=instruction) == expected(retriever, text)
    if renderer.prompter.placeholders:
        text = retriever.pair_prompt([A, "Why?"], [B, "So."])
        assert ids(renderer, query=[A, "Why?"], document=[B, "So."]) == expected(retriever, text, A, B)


@pytest.mark.parametrize("name", NAMES)
def test_each_retriever_gets_its_own_prompt(model, name):
    (check_reranker if name in RERANKERS else check_embedder)(*model(name))


@pytest.mark.parametrize("name", ["qwen3-embedding", "qwen3-vl-embedding", "qwen3-vl-reranker", "colsmol"])
def test_a_copy_without_its_prompt_files_gets_the_published_prompt(model, name, tmp_path):
    retriever, renderer = model(name)
    copy = Renderer(copy_of(renderer.checkpoint, tmp_path / "copy", PROMPT_FILES))
    (check_reranker if name in RERANKERS else check_embedder)(retriever, copy)


def test_prompts_equal_those_of_transformers_colqwen2_processor_with_its_prefixes(model, tmp_path):
    checkpoint = copy_of(model("colqwen2-hf")[1].checkpoint, tmp_path / "copy")
    path = checkpoint.folder / "processor_config.json"
    path.write_text(path.read_text().replace("Query: ", "Question: ").replace("Describe", "Read"))
    processor = transformers.ColQwen2Processor.from_pretrained(checkpoint.folder)
    renderer = Renderer(checkpoint)
    assert ids(renderer, query="Why?") == processor(text=["Why?"])["input_ids"][0].tolist()
    assert ids(renderer, document=A) == processor(images=[A])["input_ids"][0].tolist()
    assert _fingerprint(renderer) != _fingerprint(model("colqwen2-hf")[1])


def test_prompts_equal_those_of_sentence_transformers(model, tmp_path):
    from sentence_transformers.base.modules import Transformer

    def saved(name, task):
        """The module, and a renderer for the config that Sentence Transformers itself writes for it."""
        checkpoint = copy_of(model(name)[1].checkpoint, tmp_path / name)
        options = checkpoint.json("sentence_bert_config.json")
        module = Transformer(str(checkpoint.folder), transformer_task=task, **options)
        module.save_config(str(checkpoint.folder))
        assert "message" in checkpoint.json("sentence_bert_config.json")["modality_config"]
        renderer = Renderer(Checkpoint.find(str(checkpoint.folder)))
        return renderer, lambda item, **options: module.preprocess([item], **options)["input_ids"][0].tolist()

    renderer, reference = saved("qwen3-vl-embedding", "feature-extraction")
    assert ids(renderer, input="Why?") == reference("Why?", prompt=REPRESENT)
    assert ids(renderer, input=[A, "Why?"], instruction="Look.") == reference(
        {"image": A, "text": "Why?"}, prompt="Look."
    )
    renderer, reference = saved("qwen3-vl-reranker", "any-to-any")
    assert ids(renderer, query="Why?", document=A) == reference(("Why?", A))
    assert ids(renderer, query="Why?", document="So.", instruction="Look") == reference(("Why?", "So."), prompt="Look")
    renderer, reference = saved("qwen3-reranker", "text-generation")
    assert ids(renderer, query="Why?", document="So.") == reference(("Why?", "So."))
    assert ids(renderer, query="Why?", document="So.", instruction="Look") == reference(("Why?", "So."), prompt="Look")


@pytest.mark.parametrize("name", ["colqwen2-adapter", "colqwen2.5-adapter", "colsmol"])
def test_late_interaction_prompts_and_references_equal_those_of_sentence_transformers(model, name):
    from sentence_transformers import MultiVectorEncoder

    retriever, renderer = model(name)
    encoder = MultiVectorEncoder(str(retriever.folder), device="cpu")
    for task, item in ("query", "Why?"), ("document", A), ("document", "So."):
        assert ids(renderer, **{task: item}) == encoder.preprocess([item], task=task)["input_ids"][0].tolist()
        (vectors,) = getattr(encoder, f"encode_{task}")([item])
        np.testing.assert_allclose(retriever.embed(item, query=task == "query"), vectors, atol=1e-4)


def test_the_reference_equals_transformers_colqwen2_once_that_has_a_pictures_positions(model):
    """By itself, transformers 5's class numbers a picture's tokens as text, unlike version 4's and the authors'."""
    retriever, _ = model("colqwen2-hf")
    inputs = retriever.inputs(retriever.prompt(A), [A])
    names = "input_ids", "mm_token_type_ids", "image_grid_thw"
    positions, _ = retriever.backbone.get_rope_index(**{name: inputs[name] for name in names})
    page = transformers.ColQwen2Processor.from_pretrained(retriever.folder)(images=[A])
    output = transformers.ColQwen2ForRetrieval.from_pretrained(retriever.folder)(**page, position_ids=positions)
    np.testing.assert_allclose(retriever.embed(A), output.embeddings[0].detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3-reranker", "qwen3-vl-reranker"])
def test_a_rerankers_default_prompt_outranks_the_instruction_in_its_template(model, name, tmp_path):
    retriever, _ = model(name)
    folder = shutil.copytree(retriever.folder, tmp_path / "copy")
    config = {"prompts": {"query": "Find text."}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    found = ids(Renderer(Checkpoint.find(str(folder))), query="Why?", document="So.")
    assert found == expected(retriever, retriever.pair_prompt("Why?", "So.", "Find text."))


def test_an_instruction_takes_the_form_that_the_model_knows(model):
    retriever, renderer = model("qwen3-embedding")
    assert ids(renderer, input="x", instruction="Find") == expected(retriever, "Instruct: Find\nQuery:x")
    retriever, renderer = model("qwen3-vl-embedding")
    for given, written in (" Find it ", "Find it."), ("Where?", "Where?"), ("找。", "找。"), ("", REPRESENT):
        text = retriever.prompt("x", instruction=written)
        assert ids(renderer, query="x", instruction=given) == expected(retriever, text)
    assert ids(renderer, input="") == expected(retriever, retriever.prompt("NULL"))
    for name in ("colqwen2", "colsmol"):
        with pytest.raises(InvalidRequest, match="no place for an instruction"):
            ids(model(name)[1], query="x", instruction="Find")


@pytest.mark.parametrize("name", ["qwen3-vl-embedding", "qwen3-vl-reranker", "colqwen2"])
def test_a_video_stands_where_a_picture_would(model, name):
    _, renderer = model(name)
    video = Media(Modality.VIDEO, header=Header(64, 64, (0.0, 0.5, 1.0, 1.5), 2.0))
    query = {"query": "Why?"} if name in RERANKERS else {}

    def around(item):
        prompt = renderer.render(request_for(document=item, **query)).prompt
        (span,) = prompt.spans
        return prompt.token_ids[: span.offset], prompt.token_ids[span.offset + span.length :]

    assert around(video) == around(A)


@pytest.mark.parametrize("name", NAMES)
def test_typed_control_tokens_stay_text(model, name):
    _, renderer = model(name)
    codec = renderer.tokens.codec
    typed = "".join(
        token.content for token in renderer.checkpoint.tokenizer.added_tokens_decoder.values() if token.special
    )

    def controls(*texts):
        fields = {"query": list(texts)} | ({"document": list(texts)} if name in RERANKERS else {})
        found = ids(renderer, **fields, instruction=None if name.startswith("col") else "".join(texts))
        assert "".join(texts) in codec.full.decode(found, skip_special_tokens=False)
        return [token for token in found if token in codec.controls]

    assert controls(typed, "<|im_", "end|>") == controls("plain")


def test_no_control_token_forms_between_a_query_and_a_document_that_are_joined(tiny_vlm, tmp_path):
    renderer = Renderer(copy_of(tiny_vlm, tmp_path / "copy", convert="classify"))
    found = ids(renderer, query="<end_of_", document="utterance>")
    assert tiny_vlm.tokenizer.decode(found) == "<end_of_utterance>"
    assert len(found) > 1


def test_messages_get_the_models_prompt_unless_they_say_how_to_render(model):
    retriever, renderer = model("qwen3-vl-embedding")
    turns = [("system", "Look"), ("user", A, "Why?")]
    own = expected(retriever, retriever.prompt(A, "Why?", instruction="Look"), A)
    assert chat_ids(renderer, turns) == own
    assert chat_ids(renderer, turns[1:]) == ids(renderer, input=[A, "Why?"])
    assert chat_ids(renderer, turns, {"add_generation_prompt": True}) == own
    variables = {"template_variables": {"instruction": "Look."}}
    assert chat_ids(renderer, turns[1:], variables) == ids(renderer, input=[A, "Why?"], instruction="Look.")
    # The form of vLLM's example for this model.
    assert (
        chat_ids(renderer, [*turns, ("assistant", "")], {"continue_final_message": True}, add_special_tokens=True)
        == own
    )
    assert chat_ids(renderer, turns, {"add_generation_prompt": True}, add_special_tokens=False) == own[:-1]
    closed = retriever.processor.apply_chat_template(for_transformers(turns))
    assert chat_ids(renderer, turns, add_special_tokens=True) == expected(retriever, closed, A)
    assert chat_ids(model("qwen3-embedding")[1], [("user", "x")]) == ids(model("qwen3-embedding")[1], input="x")
    assert chat_ids(model("colsmol")[1], [("user", A)]) == ids(model("colsmol")[1], document=A)


def test_a_chat_model_under_runner_pooling_gets_vllms_prompts(tiny_vlm, tmp_path):
    renderer = Renderer(copy_of(tiny_vlm, tmp_path / "copy", runner="pooling"))
    assert ids(renderer, input="Why?") == tiny_vlm.tokenizer.encode("Why?")
    turns = [("user", A, "Why?")]
    chat = list(Renderer(tiny_vlm).render(for_renderer(turns, add_generation_prompt=False)).prompt.token_ids)
    assert chat_ids(renderer, turns) == ids(renderer, input=[A, "Why?"]) == chat
    with pytest.raises(InvalidRequest, match="--runner pooling"):
        ids(Renderer(tiny_vlm), input="Why?")


def test_a_score_template_from_the_flag_gets_strings_as_in_vllm(model):
    retriever, renderer = model("qwen3-vl-reranker")
    said = "{{ messages | selectattr('role', 'eq', '%s') | map(attribute='content') | first }}"
    template = "{{ instruction | default('Judge') }} D:" + said % "document" + " Q:" + said % "query"
    flagged = Renderer(renderer.checkpoint, Settings("", chat_template=template))
    image = renderer.prompter.placeholders[Modality.IMAGE]
    prompt = flagged.render(request_for(query=A, document=[B, "So."], instruction="Look")).prompt
    assert list(prompt.token_ids) == expected(retriever, f"Look D:{image}So. Q:{image}", B, A)
    assert [span.media_index for span in prompt.spans] == [1, 0]
    assert ids(flagged, query="a", document="b") == expected(retriever, "Judge D:b Q:a")
    with pytest.raises(StartupError, match="query or document"):
        Renderer(renderer.checkpoint, Settings("", chat_template=said % "user"))


@pytest.mark.parametrize("name", ["qwen3-reranker", "qwen3-vl-reranker", "colqwen2"])
def test_a_chat_template_from_the_flag_leaves_the_prompts_of_queries_alone(model, name):
    retriever, renderer = model(name)
    settings = Settings("", chat_template=model("qwen3-vl-embedding")[1].checkpoint.chat_template)
    flagged = Renderer(renderer.checkpoint, settings)
    (check_reranker if name in RERANKERS else check_embedder)(retriever, flagged)
    prompt = flagged.render(for_renderer([("user", "Hi")])).prompt
    assert list(prompt.token_ids) == expected(retriever, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("name", ["qwen3-embedding", "qwen3-vl-embedding", "colqwen2"])
def test_truncation_cuts_only_the_callers_text(model, name):
    _, renderer = model(name)
    picture = [A] if name == "qwen3-vl-embedding" else []
    text = "0123456789" * 500  # Each digit is a token.
    short = ids(renderer, query=[*picture, text[:13]])
    cut = partial(ids, renderer, query=[*picture, text])
    assert cut(truncate_prompt_tokens=len(short)) == cut(max_query_tokens=13, max_model_len=len(short)) == short
    assert cut(truncate_prompt_tokens=-1, max_model_len=len(short)) == short
    assert cut(truncate_prompt_tokens=len(short), truncate_left=True) == ids(renderer, query=[*picture, text[-13:]])
    assert ids(renderer, query=[*picture, text[:13]], truncate_prompt_tokens=-1) == short
    with pytest.raises(ContextTooLong, match="they are never cut"):
        cut(truncate_prompt_tokens=len(short) - 14)
    with pytest.raises(ContextTooLong, match=f"is {len(short) - 1} tokens .* truncate_prompt_tokens"):
        ids(renderer, query=[*picture, text[:13]], max_model_len=len(short) - 1)


def test_truncation_equals_the_tokenizers_and_keeps_its_end_token(model):
    retriever, renderer = model("qwen3-embedding")
    text = "seconds of sunshine " * 40
    whole = ids(renderer, input=text)
    for most in (2, 7, 50):
        reference = retriever.processor(text, truncation=True, max_length=most)["input_ids"]
        assert ids(renderer, input=text, truncate_prompt_tokens=most) == reference
        assert ids(renderer, token_ids=tuple(whole), truncate_prompt_tokens=most) == reference
        assert chat_ids(renderer, [("user", text)], truncate_prompt_tokens=most) == reference
    assert ids(renderer, input="ééé", truncate_prompt_tokens=4) == ids(renderer, input="é")
    assert ids(renderer, input="ééa", truncate_prompt_tokens=5, truncate_left=True) == ids(renderer, input="éa")
    assert len(ids(renderer, input="<|im_end|>" * 100, truncate_prompt_tokens=200)) == 200


def test_a_pair_loses_its_longer_text_first(model):
    _, renderer = model("qwen3-vl-reranker")

    def pair(query, document, **fields):
        return ids(renderer, query="1" * query, document=[A, "2" * document], **fields)

    most = len(pair(10, 10))
    assert pair(5, 900, truncate_prompt_tokens=most) == pair(5, 15)
    assert pair(900, 5, truncate_prompt_tokens=most) == pair(15, 5)
    assert pair(900, 900, truncate_prompt_tokens=most) == pair(10, 10)
    assert pair(900, 900, max_query_tokens=3, max_document_tokens=4) == pair(3, 4)


def test_cutting_a_text_that_the_template_leaves_out_ends_soon(model, monkeypatch):
    _, renderer = model("colsmol")
    most = len(ids(renderer, document=A)) - 1
    spy = Mock(wraps=renderer._finish)
    monkeypatch.setattr(renderer, "_finish", spy)
    with pytest.raises(ContextTooLong, match="they are never cut"):
        ids(renderer, document=[A, "1" * 5000], truncate_prompt_tokens=most)
    assert spy.call_count < 20 < most


def test_a_huge_text_is_cut_or_refused_without_being_tokenized(model):
    _, renderer = model("qwen3-embedding")
    text = "word " * 4_000_000
    start = time.process_time()
    assert len(ids(renderer, input=text, truncate_prompt_tokens=100)) == 100
    with pytest.raises(ContextTooLong):
        ids(renderer, input=text)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("qwen3-embedding", {}, "Give one of"),
        ("qwen3-embedding", {"input": "a", "query": "b"}, "Give one of"),
        ("qwen3-embedding", {"query": "a", "document": "b"}, "separately"),
        ("qwen3-embedding", {"input": A}, "takes no images"),
        ("qwen3-embedding", {"input": "a", "truncate_prompt_tokens": 10**9}, "at most the maximum"),
        ("qwen3-embedding", {"input": "a", "truncate_prompt_tokens": -2}, "at most the maximum"),
        ("qwen3-embedding", {"chat": Chat((Message("user", (Part(media_index=0),)),))}, "past the request's"),
        ("qwen3-embedding", {"chat": Chat(()), "truncate_prompt_tokens": 9}, "at least one message"),
        ("qwen3-embedding", {"input": "", "add_special_tokens": False}, "empty"),
        ("colqwen2", {"document": ""}, "empty"),
        ("qwen3-reranker", {"query": "a"}, "both a query and a document"),
    ],
)
def test_bad_requests_are_refused(model, name, fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        ids(model(name)[1], **fields)


def test_a_renderer_that_does_not_know_the_field_refuses_the_request(model):
    request = request_for(query="a", instruction="", add_special_tokens=False)
    message = wire.to_message(request, renderer_pb2.RenderRequest)
    assert wire.to_record(message, RenderRequest) == request
    message.ClearField("retrieval")
    with pytest.raises(InvalidRequest, match="Give one of"):
        model("qwen3-embedding")[1].render(wire.to_record(message, RenderRequest))
