"""`LLM.embed`, `encode` and `score`, against transformers on tiny checkpoints."""

import base64
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from foveal import LLM, PoolingParams
from foveal.errors import BadMedia, InvalidRequest, StartupError
from foveal.offline import pooling_batch
from support.images import image_part, noise, saved, text_part
from support.pdfs import pdf
from support.retrievers import REPRESENT, tiny_retriever
from support.videos import video_file

TEXTS = ["The capital of France is Paris.", "Cats sleep.", "Ünïcödé 猫"]
QUERY = "Where is Paris?"
WIDE, TALL = noise(128, 64), noise(64, 96, seed=1)


@contextmanager
def opened(name, folders, **arguments):
    reference = tiny_retriever(name, folders.mktemp(name))
    with LLM(reference.folder, dtype="float32", max_model_len=512, pdf_page_pixels=128, **arguments) as llm:
        llm.reference = reference
        yield llm


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with opened("qwen3-vl-embedding", tmp_path_factory, runner="pooling", max_num_seqs=2) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    overrides = {
        "architectures": ["Qwen3VLForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    with opened("qwen3-vl-reranker", tmp_path_factory, runner="pooling", hf_overrides=overrides) as llm:
        yield llm


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    with opened("colqwen2", tmp_path_factory) as llm:
        yield llm


def vectors(results):
    return [result.outputs.embedding for result in results]


def scores(results):
    return [result.outputs.score for result in results]


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_text_and_pictures_in_every_form_equal_transformers(embedder, tmp_path):
    TALL.save(tmp_path / "tall.png")
    forms = [
        *((text, [text]) for text in TEXTS),
        (WIDE, [WIDE]),
        ({"multi_modal_data": {"image": [WIDE, tmp_path / "tall.png"]}}, [WIDE, TALL]),
        (
            {"content": [{"type": "image_pil", "image_pil": WIDE}, image_part(TALL), text_part("Hi")]},
            [WIDE, TALL, "Hi"],
        ),
    ]
    results = embedder.embed([given for given, _ in forms])
    assert_close(vectors(results), [embedder.reference.embed(*parts) for _, parts in forms])
    (alone,) = embedder.embed(TEXTS[0])
    assert_close(alone.outputs.embedding, results[0].outputs.embedding)
    assert (
        alone.prompt_token_ids
        == embedder.reference.inputs(embedder.reference.prompt(TEXTS[0]))["input_ids"][0].tolist()
    )
    assert (alone.outputs.hidden_size, alone.finished) == (48, True)
    assert alone.num_cached_tokens > 0
    assert len({each.request_id for each in (alone, *results)}) == len(forms) + 1


def test_a_video_equals_transformers(embedder):
    reference, frames = embedder.reference, [noise(64, 64, seed) for seed in range(4)]
    metadata = {"fps": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    inputs = reference.processor(
        text=[reference.prompt("<|vision_start|><|video_pad|><|vision_end|>")],
        videos=[frames],
        video_metadata=[metadata],
        do_sample_frames=False,
        return_tensors="pt",
    )
    with torch.inference_mode():
        expected = F.normalize(reference.backbone(**inputs).last_hidden_state[:, -1], dim=-1)
    assert_close(vectors(embedder.embed({"multi_modal_data": {"video": (frames, {"fps": 2.0})}})), expected)


def test_a_videos_start_and_end_mean_what_they_do_in_a_video_part(embedder):
    frames, clip = [noise(64, 64, seed) for seed in range(8)], {"start": 1, "end": 3}
    file = video_file(frames, fps=2)
    url = f"data:video/mp4;base64,{base64.b64encode(file).decode()}"
    listed = [image_part(frame)["image_url"]["url"] for frame in frames]
    parts = [
        {"type": "video_url", "video_url": {"url": url, **clip}},
        {"type": "video", "video": listed, "fps": 2, **clip},
    ]
    videos = [(file, clip), (frames, {"fps": 2, **clip}), file, (frames, {"fps": 2})]
    results = embedder.embed([{"multi_modal_data": {"video": video}} for video in videos])
    assert_close(vectors(results[:2]), vectors(embedder.embed([{"content": [part]} for part in parts])))
    assert all(len(results[n].prompt_token_ids) < len(results[n + 2].prompt_token_ids) for n in range(2))


def test_prompts_that_are_written_out_for_vllm_are_not_wrapped_again(embedder):
    reference = embedder.reference
    text = reference.prompt(QUERY)
    prompts = [
        text,
        {"prompt_token_ids": reference.inputs(text)["input_ids"][0].tolist()},
        {"prompt": reference.prompt(WIDE), "multi_modal_data": {"image": WIDE}},
    ]
    results = embedder.embed(prompts)
    assert_close(vectors(results), [reference.embed(QUERY), reference.embed(QUERY), reference.embed(WIDE)])
    (as_text,) = embedder.embed(text, role="document")
    start = results[0].prompt_token_ids[0]
    assert as_text.prompt_token_ids.count(start) == 3
    assert len(as_text.prompt_token_ids) > len(text)


def test_a_page_of_a_pdf_is_embedded_as_if_it_were_alone(embedder, tmp_path):
    (path := tmp_path / "both.pdf").write_bytes(pdf(WIDE, TALL))
    alone = vectors(embedder.embed([{"multi_modal_data": {"image": pdf(page)}} for page in (WIDE, TALL)]))
    assert np.abs(np.subtract(*alone)).max() > 1e-3
    part = {"type": "file", "file": {"file_data": base64.b64encode(path.read_bytes()).decode(), "page": 2}}
    pages = [{"multi_modal_data": {"image": path}, "page": number} for number in (1, 2, 3)]
    assert_close(vectors(embedder.embed([*pages[:2], {"content": [part]}])), [*alone, alone[1]])
    with pytest.raises(BadMedia, match=r"prompts\[2\].*the last page is 2"):
        embedder.embed(pages)


def test_the_call_for_a_page_does_not_carry_its_pdf(embedder, monkeypatch):
    services, sent = embedder._runtime.services(), []
    generate = services.generate
    monkeypatch.setattr(services, "generate", lambda request: sent.extend(request.media) or generate(request))
    embedder.embed([{"multi_modal_data": {"image": pdf("One", "Two")}, "page": number} for number in (1, 2)])
    assert [(item.page, item.file) for item in sent] == [(1, None), (2, None)]


def test_each_input_has_its_own_params(embedder):
    reference = embedder.reference
    params = [PoolingParams(dimensions=16), PoolingParams(use_activation=False)]
    short, raw = vectors(embedder.embed([QUERY, QUERY], pooling_params=params, instruction="Find it."))
    assert_close(short, reference.embed(QUERY, instruction="Find it.", dimensions=16))
    assert_close(raw, reference.states(reference.prompt(QUERY, instruction="Find it."))[-1])


def test_truncation_cuts_the_text_and_keeps_the_models_prompt(embedder):
    size = len(embedder.embed("12345")[0].prompt_token_ids)
    for options, kept in [
        ({"truncate_prompt_tokens": size}, "12345"),
        ({"truncation": True, "max_length": size, "truncation_side": "left"}, "56789"),
    ]:
        results = embedder.embed("123456789", tokenization_kwargs=options)
        assert_close(vectors(results), [embedder.reference.embed(kept)])


def test_encode_gives_a_one_vector_models_vector_or_each_tokens(embedder):
    reference = embedder.reference
    assert_close(embedder.encode(QUERY)[0].outputs.data, reference.embed(QUERY, instruction=REPRESENT))
    (result,) = embedder.encode(QUERY, pooling_task="token_embed")
    assert_close(result.outputs.data, F.normalize(reference.states(reference.prompt(QUERY)), dim=-1))


def test_a_late_interaction_model_has_a_prompt_for_each_role(late):
    assert_close(late.encode(QUERY, role="query")[0].outputs.data, late.reference.embed(QUERY, query=True))
    for image, result in zip((WIDE, TALL), late.encode([WIDE, TALL], pooling_task="token_embed"), strict=True):
        assert_close(result.outputs.data, late.reference.embed(image))


@pytest.mark.parametrize("kind", ["embedder", "reranker", "late"])
def test_every_pairing_is_scored_as_by_transformers(request, kind, monkeypatch):
    monkeypatch.setattr(pooling_batch, "_GROUP_ROWS", 2)
    llm = request.getfixturevalue(kind)
    score, documents = llm.reference.score, [WIDE, TEXTS[0], TALL]
    assert_close(scores(llm.score(QUERY, documents)), [score(QUERY, each) for each in documents])
    assert_close(scores(llm.score(TEXTS, WIDE)), [score(each, WIDE) for each in TEXTS])
    assert_close(scores(llm.score(TEXTS, documents)), list(map(score, TEXTS, documents)))


def test_a_reranker_takes_an_instruction_and_content_as_in_vllm(reranker):
    document = {"content": [image_part(WIDE), text_part("A caption.")]}
    expected = [reranker.reference.score(QUERY, [WIDE, "A caption."], "Find it.")]
    params = PoolingParams(extra_kwargs={"chat_template_kwargs": {"instruction": "Find it."}})
    assert_close(scores(reranker.score(QUERY, document, pooling_params=params)), expected)
    assert_close(scores(reranker.score(QUERY, document, instruction="Find it.")), expected)


def test_a_long_list_keeps_its_order_and_moves_the_progress_bar(embedder):
    texts, steps = [str(number) for number in range(40)], []
    results = embedder.embed(texts, use_tqdm=lambda **_: SimpleNamespace(update=steps.append, close=lambda: None))
    assert_close(vectors(results), [embedder.reference.embed(text) for text in texts])
    assert sorted(steps) == [8, 16, 16]
    assert embedder.embed([]) == []


def test_a_uuid_names_an_item_from_an_earlier_group(embedder, monkeypatch):
    monkeypatch.setattr(pooling_batch, "_GROUP_ROWS", 1)
    inputs = [{"multi_modal_data": {"image": x}, "multi_modal_uuids": {"image": "wide"}} for x in (saved(WIDE), None)]
    assert_close(vectors(embedder.embed(inputs)), [embedder.reference.embed(WIDE)] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed(["Hi", 3]), r"(?s)An input is a string.*prompts\[1\]"),
        (lambda llm: llm.embed(["Hi"] * 20 + ["x" * 600]), r"(?s)512.*prompts\[20\]"),
        (lambda llm: llm.embed({}), "needs content"),
        (lambda llm: llm.embed({"text": "Hi"}), "no key 'text'"),
        (lambda llm: llm.embed({"content": "Hi", "prompt": "Hi"}), "has no prompt"),
        (lambda llm: llm.embed({"content": [WIDE]}), "image_pil"),
        (lambda llm: llm.embed({"content": "Hi", "page": 1}), "exactly one item"),
        (lambda llm: llm.embed({"multi_modal_data": {"image": WIDE}, "page": 0}), "counted from 1"),
        (lambda llm: llm.embed({"multi_modal_data": {"image": WIDE}, "page": 1}), "not a PDF"),
        (lambda llm: llm.embed({"multi_modal_data": {"image": b"junk"}}), r"prompts\[0\]"),
        (lambda llm: llm.embed({"prompt": "Hi"}, tokenization_kwargs={"truncate_prompt_tokens": 1}), "finished"),
        (lambda llm: llm.embed("Hi", tokenization_kwargs={"padding": True}), "keys are among"),
        (lambda llm: llm.embed("Hi", role="passage"), "role is"),
        (lambda llm: llm.embed("Hi", pooling_params={"dimensions": 8}), "must be a PoolingParams"),
        (lambda llm: llm.embed("Hi", pooling_params=PoolingParams(dimensions=8.5)), "whole number"),
        (lambda llm: llm.embed("Hi", pooling_params=PoolingParams(dimensions=49)), "48"),
        (lambda llm: llm.encode("Hi", pooling_task="classify"), "pooling_task"),
        (lambda llm: llm.score(TEXTS[:2], TEXTS), "2 queries and 3 documents"),
        (lambda llm: llm.score("Hi", []), "0 documents"),
        (lambda llm: llm.score("Hi", "Ho", chat_template="{{ messages }}"), "constructor"),
        (lambda llm: llm.generate("Hi"), "embedding model"),
    ],
)
def test_a_bad_call_is_explained_and_the_llm_stays_usable(embedder, call, message):
    with pytest.raises(InvalidRequest, match=message):
        call(embedder)
    assert_close(vectors(embedder.embed(QUERY)), [embedder.reference.embed(QUERY)])


def test_a_call_that_does_not_suit_the_model_names_one_that_does(reranker, late):
    with pytest.raises(InvalidRequest, match=r"reranker.*score"):
        reranker.encode("Hi")
    with pytest.raises(InvalidRequest, match=r"late-interaction.*encode"):
        late.embed("Hi")


def test_the_constructor_makes_an_embedder_of_a_chat_model(tiny_vlm):
    with LLM(tiny_vlm.folder, dtype="float32", task="embed", pooler_config={"pooling_type": "MEAN"}) as llm:
        (each,) = llm.encode("Hi there", PoolingParams(use_activation=False), pooling_task="token_embed")
        assert_close(vectors(llm.embed("Hi there")), F.normalize(each.outputs.data.mean(0, keepdim=True), dim=-1))
    with pytest.raises(StartupError, match="hf_overrides cannot set 'rope_theta'"):
        LLM(tiny_vlm.folder, hf_overrides={"rope_theta": 1})
