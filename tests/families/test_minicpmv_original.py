"""MiniCPM-V against what its makers' code gives for tiny checkpoints, and against its published configs."""

import asyncio
import json
import math
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tokenizers import AddedToken, Tokenizer, models

from foveal.checkpoint import Checkpoint
from foveal.errors import InvalidRequest
from foveal.families import Family
from foveal.families.minicpmv.model import buckets
from foveal.formats.arrays import to_array
from foveal.formats.tokenizer import load_tokenizer
from foveal.kernels.layout import AttentionMetadata
from foveal.kernels.reference import Kernels
from foveal.layers.decoder import Batch
from foveal.layers.source import Source
from foveal.layers.tower import Tile
from foveal.layers.weights import Weights
from foveal.media.header import describe
from foveal.records import EncodeRequest, GenerateRequest, Header, Media, Modality, RenderRequest, Sampling
from foveal.services.encoder.encoder import Encoder
from foveal.services.llm.async_engine import AsyncEngine
from foveal.services.llm.sampling import head as sampling_head
from foveal.services.renderer.renderer import Renderer
from foveal.settings import Settings
from support.chats import for_openai, for_renderer
from support.encoding import embeddings
from support.images import image_part, text_part
from support.stack import Stack, token_ids
from support.videos import Frames

SHARED = Path(__file__).parents[3] / "shared" / "minicpmv"
FLOAT32 = Settings("", dtype="float32", max_model_len=2048, kv_cache_mb=16)
MARKER = "(<image>./</image>)"

pytestmark = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/minicpmv")
each_version = pytest.mark.parametrize("version", ["2.0", "2.5", "2.6"])


def read(name):
    return json.loads((SHARED / name).read_text())


@cache
def tiny(version):
    return Checkpoint(SHARED / f"v{version}/tiny")


def cases(version):
    return {case["name"]: case for case in read(f"v{version}/tiny/expected.json")["cases"]}


def spelled_out(text):
    return re.sub(r"<unk>\*(\d+)", lambda match: "<unk>" * int(match[1]), text)


def turns_of(case):
    def part(given):
        if given["type"] == "text":
            return given["text"]
        image = Image.open(SHARED.parent / "media" / given["image"]).convert("RGB")
        return image.resize(given.get("resize", image.size), Image.Resampling.BICUBIC)

    return [
        (m["role"], *([m["content"]] if isinstance(m["content"], str) else map(part, m["content"])))
        for m in case["messages"]
    ]


def request_of(case):
    return for_renderer(turns_of(case), processor_options=case.get("options"))


async def run(checkpoint, requests, monkeypatch, settings=FLOAT32):
    """For each request: its prompt, its items' embeddings, the first logits, and 12 greedy tokens."""
    renderer, encoder, logits, results = Renderer(checkpoint), Encoder(checkpoint, settings), [], []
    driver = AsyncEngine(checkpoint, settings, encoder.encode)
    stepping = asyncio.create_task(driver.run())
    monkeypatch.setattr(sampling_head, "sample", lambda rows, _: [logits.append(x) or int(x.argmax()) for x in rows])
    try:
        for request in requests:
            prompt = renderer.render(request).prompt
            items = [
                await embeddings(encoder, EncodeRequest(request.media[s.media_index], s.plan)) for s in prompt.spans
            ]
            logits.clear()
            generate = GenerateRequest(prompt, request.media, Sampling(max_tokens=12))
            tokens = token_ids([response async for response in driver.generate(generate)])
            results.append((prompt, torch.cat(items)[:, 0], logits[0].cpu(), tokens))
    finally:
        stepping.cancel()
    return results


def assert_near(ours, theirs):
    torch.testing.assert_close(ours.reshape(theirs.shape), theirs, atol=1e-4, rtol=0)


@each_version
async def test_ids_bounds_embeddings_logits_and_tokens_equal_the_original(version, monkeypatch):
    expected, all_cases = load_file(tiny(version).folder / "expected.safetensors"), cases(version)
    results = await run(tiny(version), map(request_of, all_cases.values()), monkeypatch)
    for (name, case), (prompt, items, logits, tokens) in zip(all_cases.items(), results, strict=True):
        assert list(prompt.token_ids) == case["prompt_token_ids"]
        assert [[run.offset, run.end] for span in prompt.spans for run in span.embedded] == case["image_bounds"]
        if (version, name) == ("2.5", "two_images"):
            # The original pads the second image to the first's length. Here each is as it would be alone.
            assert_near(items[:-96], expected["two_images.resampler"][:-1])
            assert_near(items[-96:], expected["unsliced.resampler"])
            assert not torch.allclose(items[-96:], expected["two_images.resampler"][-1], atol=1e-2)
            continue
        if name in ("unsliced", "sliced", "two_images"):
            assert_near(items, expected[f"{name}.resampler"])
        assert_near(logits, expected[f"{name}.logits"])
        assert tokens == case["greedy_token_ids"]


async def test_2_5_pads_nothing_if_its_config_says_so(tmp_path, monkeypatch):
    shutil.copytree(tiny("2.5").folder, tmp_path / "copy", copy_function=shutil.copyfile)
    (tmp_path / "copy/config.json").write_text(json.dumps(tiny("2.5").config | {"batch_vision_input": False}))
    expected = load_file(tiny("2.5").folder / "expected.safetensors")
    differing = [case for case in cases("2.5").values() if "unpadded" in case]
    assert len(differing) == 3
    results = await run(Checkpoint(tmp_path / "copy"), map(request_of, differing), monkeypatch)
    for case, (_, items, logits, tokens) in zip(differing, results, strict=True):
        if case["name"] != "multi_turn_grid":
            assert_near(items.unflatten(0, (-1, 96))[:, :8], expected[f"{case['name']}.unpadded.resampler_first8"])
        assert_near(logits, expected[f"{case['name']}.unpadded.logits"])
        assert tokens == case["unpadded"]["greedy_token_ids"]


async def test_2_5_answers_two_images_as_the_original_does_given_its_embeddings(monkeypatch):
    case, expected = cases("2.5")["two_images"], load_file(tiny("2.5").folder / "expected.safetensors")
    request, theirs = request_of(case), expected["two_images.resampler"].flatten(0, 1).split([288, 96])
    ready = [
        describe(Media(Modality.IMAGE, header=item.header, embeddings=to_array(tensor)), 10**9)
        for item, tensor in zip(request.media, theirs, strict=True)
    ]
    ready[1] = describe(replace(ready[1], header=Header()), 10**9)  # One tile needs no size.
    ((_, _, logits, tokens),) = await run(tiny("2.5"), [replace(request, media=tuple(ready))], monkeypatch)
    assert_near(logits, expected["two_images.logits"])
    assert tokens == case["greedy_token_ids"]


@each_version
async def test_bfloat16_stays_near_the_original(version, monkeypatch):
    expected = load_file(tiny(version).folder / "expected.safetensors")
    settings = replace(FLOAT32, dtype="bfloat16")
    ((_, items, logits, _),) = await run(tiny(version), [request_of(cases(version)["sliced"])], monkeypatch, settings)
    for ours, theirs in ((items, expected["sliced.resampler"]), (logits, expected["sliced.logits"])):
        assert (ours.flatten() - theirs.flatten()).norm() < 0.05 * theirs.norm()


@each_version
def test_all_four_services_give_the_originals_answers(version):
    with Stack(tiny(version).folder, "--dtype", "float32", "--max-model-len", 2048, "--kv-cache-mb", 16) as stack:
        for name, case in cases(version).items():
            responses = list(stack.chat_over_grpc(request_of(case), max_tokens=12))
            assert responses[-1].usage.prompt_tokens == len(case["prompt_token_ids"])
            if (version, name) != ("2.5", "two_images"):
                assert token_ids(responses) == case["greedy_token_ids"]
        case = cases(version)["sliced"]
        assert stack.chat(for_openai(turns_of(case)), max_tokens=12).choices[0].message.content == case["greedy_text"]

        if case := cases(version).get("video_frames"):  # As a video, it needs no options.
            ((_, *frames, question),) = turns_of(case)
            video = {"type": "video", "video": [image_part(frame)["image_url"]["url"] for frame in frames], "fps": 1}
            answer = stack.chat([{"role": "user", "content": [video, text_part(question)]}], max_tokens=12)
            assert answer.choices[0].message.content == case["greedy_text"]


def test_a_video_is_its_frames_with_the_makers_options():
    case = cases("2.6")["video_frames"]
    ((_, *frames, question),) = turns_of(case)
    prompt = Renderer(tiny("2.6")).render(for_renderer([("user", Frames(frames), question)])).prompt
    assert list(prompt.token_ids) == case["prompt_token_ids"]
    assert [[run.offset, run.end] for run in prompt.spans[0].embedded] == case["image_bounds"]


@each_version
def test_raw_prompts_take_the_marker_as_text_or_ids_or_already_expanded(version):
    renderer, case = Renderer(tiny(version)), cases(version)["two_images"]
    chat = request_of(case)
    expected, expanded = renderer.render(chat).prompt, spelled_out(case["prompt"])
    text, count = re.subn(r"(?<=\n)<image.*(?=\n)", MARKER, expanded)
    assert count == 2
    for raw in (text, expanded):
        assert renderer.render(RenderRequest(text=raw, media=chat.media)).prompt == expected
    assert renderer.render(RenderRequest(token_ids=expected.token_ids, media=chat.media)).prompt == expected

    # Ids are spliced as they are, so they lack the space that 2.0's tokenizer puts before text that follows a tag.
    spaces = {span.offset + span.length for span in expected.spans if version == "2.0"}
    ids = tuple(tiny(version).tokenizer.encode(text))
    spliced = renderer.render(RenderRequest(token_ids=ids, media=chat.media)).prompt
    assert list(spliced.token_ids) == [token for i, token in enumerate(expected.token_ids) if i not in spaces]


@each_version
def test_typed_slots_and_tags_take_no_embeddings(version):
    renderer, ((_, image, _),) = Renderer(tiny(version)), turns_of(cases(version)["unsliced"])
    tokenizer, typed = tiny(version).tokenizer, "<image><unk></image><slice><unk>"
    controls = tokenizer.convert_tokens_to_ids(["<unk>", "<image>", "</image>", "<slice>"])
    queries = tiny(version).config["query_num"]

    request = for_renderer([("user", typed, image, typed), ("assistant", typed), ("user", MARKER)])
    prompt = renderer.render(request).prompt
    assert [prompt.token_ids.count(token) for token in controls] == [queries, 1, 1, 0]
    assert tokenizer.backend_tokenizer.decode(prompt.token_ids).replace(" ", "").count(typed) == 3

    raw = renderer.render(RenderRequest(text=f"<unk>{MARKER}<unk>", media=request.media)).prompt
    assert raw.token_ids.count(controls[0]) == queries + 2
    assert [run.length for run in raw.spans[0].embedded] == [queries]


def test_2_0_writes_its_roles_as_text():
    renderer, tokenizer = Renderer(tiny("2.0")), tiny("2.0").tokenizer
    turns = [("system", "Be brief."), ("user", "Is <AI> a <用户>?"), ("assistant", "No")]
    for options, end in (({}, "<AI>"), ({"add_generation_prompt": False}, ""), ({"continue_final_message": True}, "")):
        ids = renderer.render(for_renderer(turns, **options)).prompt.token_ids
        assert list(ids) == tokenizer.encode(f"Be brief.<用户>Is <AI> a <用户>?<AI>No{end}")
    with pytest.raises(InvalidRequest, match="no tool role"):
        renderer.render(for_renderer([("user", "Hi"), ("tool", "7")]))


def test_2_5_keeps_exclamation_marks_though_they_are_its_padding():
    ids = tiny("2.5").tokenizer.encode("Hi!<|eot_id|>")
    assert load_tokenizer(tiny("2.5")).decode(ids, True) == "Hi!"


@pytest.mark.parametrize("column", ["v2.0", "v2.5", "v2.6", "v2.6_video"])
def test_the_published_configs_slice_as_the_original(column):
    prompter = Family.of(Checkpoint(SHARED / column[:4] / "published")).prompter()
    options = {"max_slice_nums": 2, "use_image_id": False} if "video" in column else {}
    for case in read("slicing.json")["cases"]:
        item = Media(Modality.IMAGE, header=Header(*case["size"]))
        plan = prompter.plan_item(item, options)
        whole, *grid = plan.sizes
        assert case[column] | {"placeholder": spelled_out(case[column]["placeholder"])} == {
            "source_size": [whole.width, whole.height],
            "grid": [plan.columns, plan.rows] if grid else None,
            "slice_size": [grid[0].width / plan.columns, grid[0].height / plan.rows] if grid else None,
            "placeholder": prompter.replacement(item, plan, 0).content,
        }


def test_position_buckets_round_as_the_original():
    lower = read("position_buckets.json")["one_lower"]
    for n in range(1, 1301):
        assert buckets(n, 70).tolist() == [70 * i // n - (i in lower.get(str(n), ())) for i in range(n)]


@pytest.mark.parametrize(
    ("version", "stops", "modalities"),
    [("2.0", (2,), 1), ("2.5", (128001, 128009), 1), ("2.6", (151643, 151645), 2)],
)
def test_the_published_configs_give_the_stop_tokens(version, stops, modalities, tmp_path):
    for path in (SHARED / f"v{version}/published").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    # The configs give the control tokens' ids. The rest of the vocabulary is filler.
    added = {int(i): t for i, t in read(f"v{version}/published/tokenizer_config.json")["added_tokens_decoder"].items()}
    words = {0: "!", 3: "a"} | {i: token["content"] for i, token in added.items()}
    tokenizer = Tokenizer(models.BPE({words.get(i, f"w{i}"): i for i in range(max(added) + 1)}, []))
    tokenizer.add_tokens([AddedToken(**token) for token in added.values()])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    renderer = Renderer(Checkpoint(tmp_path))
    assert renderer.render(RenderRequest(token_ids=(5,))).stop_token_ids == stops
    assert (renderer.prompter.version, len(renderer.prompter.placeholders)) == (version, modalities)


class ShapesOnly(Kernels):
    """Computes on the meta device, which checks shapes and holds no values."""

    def write_kv(self, k, v, cache, pages):
        assert k.shape[1:] == v.shape[1:] == cache.keys.shape[1:]

    def paged_attention(self, q, cache, pages, scale, window=0):
        return q


@pytest.mark.parametrize(
    ("version", "parameters"), [("2.0", 3_434_965_792), ("2.5", 8_537_092_336), ("2.6", 8_099_175_152)]
)
def test_exactly_the_published_tensors_are_read_and_their_shapes_fit(version, parameters, monkeypatch):
    shapes, seen, meta = {}, set(), torch.device("meta")
    for name, shape in read(f"v{version}/weights.json").items():
        layers = re.search(r"\{0\.\.(\d+)\}", name)
        shapes |= (
            {name.replace(layers[0], str(i)): shape for i in range(int(layers[1]) + 1)} if layers else {name: shape}
        )

    def read_shape(weights, source, index):
        seen.add(source.name)
        return torch.empty(source.entry["shape"], device=meta)

    monkeypatch.setattr(Weights, "_read", read_shape)
    sources = {name: Source(SHARED, name, entry={"shape": shape}) for name, shape in shapes.items()}
    family, kernels = Family.of(Checkpoint(SHARED / f"v{version}/published")), ShapesOnly(meta, torch.bfloat16)
    weights, config = Weights(kernels, sources), family.checkpoint.config
    tower, decoder = family.tower(weights), family.decoder(weights)
    assert seen == set(shapes)
    assert sum(math.prod(shapes[name]) for name in seen) == parameters

    queries = config["query_num"]
    x = tower.forward([Tile(torch.empty(364, 546, 3, dtype=torch.uint8), queries, (26 * 39,))])
    assert x.shape == (queries, *tower.embedding_shape)
    caches = [kernels.allocate_kv(6, decoder.config.kv_heads, decoder.config.head_dim) for _ in decoder.layers]
    batch = Batch(
        torch.arange(queries, device=meta)[:, None], (AttentionMetadata.of([queries], [queries], [range(6)], meta),)
    )
    assert decoder.logits(decoder.forward(x[:, 0], caches, batch)).shape == (queries, config["vocab_size"])
