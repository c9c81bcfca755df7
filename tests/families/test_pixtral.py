"""Tiny Pixtral and Mistral Small 3 against transformers and mistral_common, in both layouts and tokenizer modes."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass

import openai
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from safetensors.torch import save_file
from transformers.models.pixtral.image_processing_pixtral import get_resize_output_image_size

from foveal.checkpoint import Checkpoint
from foveal.errors import InvalidRequest, StartupError
from foveal.families import Family
from foveal.kernels.reference import Kernels
from foveal.layers.tower import Content, Tile
from foveal.layers.weights import Weights
from foveal.records import Header, Media, Modality, RenderRequest
from foveal.services.encoder.encoder import Encoder
from foveal.services.renderer.renderer import Renderer
from foveal.settings import Settings
from support.batches import Batches
from support.chats import for_openai, for_renderer, images_of
from support.checkpoints import TINY_DECODER, save_random
from support.encoding import embeddings, encode_request
from support.images import media, noise, photo
from support.mistral import EDGE, PATCH, SHIPPED, VOCABULARY, in_mistral_layout, their_ids, tiny_pixtral
from support.reference import greedy
from support.stack import Stack, token_ids
from support.tools import CLOCK, QUESTION, calls_of, named, result

TOKENS = 12
CAT, STRIP, DOT = photo("chelsea", (90, 61)), photo("rocket", (60, 400)), noise(1, 1)
BETWEEN = noise(500, 102)  # Shrunk, it is 32.64 high: mistral_common makes that 33, and transformers 32.
CHATS = {
    "text": [("user", "Tell me a story. 月")],
    "one": [("user", CAT, "What is it?")],
    "last": [("system", "Be brief."), ("user", "What is it?", STRIP)],
    "several": [("user", "Is ", DOT, CAT, " like ", STRIP, "?")],
    "turns": [("user", CAT, "What is it?"), ("assistant", "A cat."), ("user", STRIP, "And this?")],
}


@dataclass
class Tiny:
    merge: int
    checkpoint: Checkpoint
    native: Checkpoint

    def __post_init__(self):
        folder = self.checkpoint.folder
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.processor = transformers.AutoProcessor.from_pretrained(folder, mistral_format=False)
        self.mistral = MistralTokenizer.from_file(folder / "tekken.json")

    def pixels(self, images):
        side = PATCH * self.merge
        return dict(self.processor.image_processor(images, patch_size=side, return_tensors="pt")) if images else {}

    def prompt_ids(self, turns, mode):
        if mode == "mistral":
            return their_ids(self.mistral, for_openai(turns))

        def content(parts):
            if all(isinstance(part, str) for part in parts):
                return "".join(parts)
            return [
                {"type": "text", "text": p, "content": p} if isinstance(p, str) else {"type": "image"} for p in parts
            ]

        messages = [{"role": role, "content": content(parts)} for role, *parts in turns]
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return self.processor(images_of(turns) or None, text, add_special_tokens=False)["input_ids"][0].tolist()

    def answer(self, turns, mode):
        inputs = {"input_ids": torch.tensor([self.prompt_ids(turns, mode)]), **self.pixels(images_of(turns))}
        return greedy(self.model, self.processor.tokenizer, inputs, TOKENS)


@pytest.fixture(scope="module", params=[1, 2], ids=["pixtral", "small3"])
def tiny(request, tmp_path_factory):
    checkpoint = tiny_pixtral(tmp_path_factory.mktemp("transformers"), request.param)
    return Tiny(request.param, checkpoint, in_mistral_layout(checkpoint, tmp_path_factory.mktemp("own"), request.param))


def weights_of(checkpoint, dtype=torch.float32):
    return Weights.of(checkpoint, Kernels(torch.device("cpu"), dtype))


def plan(checkpoint, width, height, low_detail=False, **options):
    item = Media(Modality.IMAGE, header=Header(width, height), low_detail=low_detail)
    return Family.of(checkpoint).prompter().plan_item(item, options)


@given(st.integers(1, 900), st.integers(1, 900))
@example(*BETWEEN.size)
@example(900, 1)
def test_an_image_is_sized_as_the_reference_of_each_mode_does(tiny, width, height):
    ours = plan(tiny.native, width, height)
    theirs = tiny.mistral.instruct_tokenizer.image_encoder._image_to_num_tokens(Image.new("1", (width, height)))
    assert (ours.columns, ours.rows) == theirs
    (size,), side = plan(tiny.checkpoint, width, height).sizes, PATCH * tiny.merge
    lengths = get_resize_output_image_size(torch.empty(3, height, width), EDGE, side, "channels_first")
    # transformers can round a side down to 0.
    assert (size.height, size.width) == tuple(max(length, side) for length in lengths)


def test_low_detail_and_the_option_shrink_an_image_and_none_exceeds_the_worst_case(tiny):
    prompter, side = Family.of(tiny.native).prompter(), PATCH * tiny.merge
    worst = prompter.worst_case(Modality.IMAGE, {}).header
    assert (
        plan(tiny.native, worst.width, worst.height).tokens == plan(tiny.native, 999, 999).tokens == (EDGE // side) ** 2
    )
    assert plan(tiny.native, 800, 400, low_detail=True).tokens == 16 * 8
    assert plan(tiny.native, 800, 400, longest_edge=4 * side).tokens == 4 * 2
    with pytest.raises(InvalidRequest, match=f"from {side} to {EDGE}"):
        plan(tiny.native, 800, 400, longest_edge=EDGE + 1)


@pytest.mark.parametrize("mode", ["auto", "hf", "mistral"])
@pytest.mark.parametrize("layout", ["checkpoint", "native"])
def test_prompts_have_the_ids_of_the_modes_reference(tiny, layout, mode):
    renderer = Renderer(getattr(tiny, layout), Settings("", tokenizer_mode=mode))
    reference = {"auto": "mistral" if layout == "native" else "hf"}.get(mode, mode)
    chats = CHATS | {"between": [("user", BETWEEN)]}
    if (layout, mode, tiny.merge) == ("native", "hf", 1):  # Here the template is mistral_common's, not Pixtral's.
        del chats["last"]
    for name, turns in chats.items():
        response = renderer.render(for_renderer(turns))
        ids, spans = response.prompt.token_ids, response.prompt.spans
        assert list(ids) == tiny.prompt_ids(turns, reference), name
        embedded = [i for span in spans for run in span.embedded for i in range(run.offset, run.end)]
        assert embedded == [i for i, token in enumerate(ids) if token == 10]
        assert response.stop_token_ids == (2,)

    raw = RenderRequest(text="<s>[INST][IMG]What is it?[/INST]", media=(media(CAT),))
    expanded = renderer.render(raw).prompt
    assert list(expanded.token_ids) == tiny.prompt_ids(CHATS["one"], reference)
    assert renderer.render(RenderRequest(token_ids=expanded.token_ids, media=raw.media)).prompt == expanded


@pytest.mark.parametrize("layout", ["checkpoint", "native"])
async def test_pixels_and_embeddings_equal_transformers(tiny, layout):
    checkpoint, images = getattr(tiny, layout), [CAT, STRIP, DOT]
    with torch.no_grad():
        expected = tiny.model.get_image_features(**tiny.pixels(images)).pooler_output
    tower, tiles = Family.of(checkpoint).tower(weights_of(checkpoint)), []
    encoder = Encoder(checkpoint, Settings("", dtype="float32"))
    for image, features in zip(images, expected, strict=True):
        request, pixels = encode_request(checkpoint, image), transformers.image_utils.to_numpy_array(image)
        tiles += tower.tiles(Content(Modality.IMAGE, request.media.header, [torch.tensor(pixels)]), request.plan)
        patches = F.unfold(tiny.pixels([image])["pixel_values"], PATCH, stride=PATCH)[0].T
        torch.testing.assert_close(tower.patches(tiles[-1].data), patches)
        torch.testing.assert_close((await embeddings(encoder, request))[:, 0], features, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tower.forward(tiles)[:, 0], torch.cat(expected), atol=1e-4, rtol=1e-4)

    halved = await embeddings(Encoder(checkpoint, Settings("", dtype="bfloat16")), encode_request(checkpoint, CAT))
    assert (halved[:, 0].float() - expected[0]).norm() < 0.05 * expected[0].norm()


@pytest.mark.parametrize(("layout", "mode"), [("checkpoint", "hf"), ("native", "mistral")])
def test_served_answers_equal_transformers(tiny, layout, mode):
    with Stack(getattr(tiny, layout).folder, "--dtype", "float32") as stack:
        for name, turns in CHATS.items():
            expected = tiny.answer(turns, mode)
            assert token_ids(stack.chat_over_grpc(for_renderer(turns), max_tokens=TOKENS)) == expected.token_ids, name
            answer = stack.chat(for_openai(turns), max_tokens=TOKENS)
            assert answer.usage.prompt_tokens == len(expected.prompt_ids)
            assert answer.choices[0].message.content == expected.text
        if mode == "mistral":
            tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
            call = {"id": "abcDEF123", "type": "function", "function": {"name": "now", "arguments": "{}"}}
            messages = [
                *for_openai(CHATS["one"]),
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "content": "Noon", "tool_call_id": call["id"]},
            ]
            expected = their_ids(tiny.mistral, messages, tools=tools)
            assert stack.chat(messages, tools=tools).usage.prompt_tokens == len(expected)
            (called,) = stack.chat([QUESTION], tools=[CLOCK], tool_choice=named("clock"), max_tokens=99).choices
            assert calls_of(called.message) in ([("clock", {"utc": True})], [("clock", {"utc": False})])
            again = [QUESTION, called.message, result("Noon", called.message.tool_calls[0].id)]
            assert stack.chat(again, tools=[CLOCK]).usage.completion_tokens
            with pytest.raises(openai.BadRequestError, match="Unexpected role 'tool' after role 'user'"):
                stack.chat(messages[::2])


def test_a_text_only_model_is_served_from_mistrals_layout_with_sentencepiece(tmp_path):
    config = transformers.MistralConfig(**TINY_DECODER, vocab_size=32768, sliding_window=None)
    checkpoint = save_random(transformers.MistralForCausalLM, config, tmp_path / "transformers")
    path = shutil.copy(SHIPPED / "mistral_instruct_tokenizer_240323.model.v3", checkpoint.folder / "tokenizer.model.v3")
    model, tokenizer = (
        transformers.MistralForCausalLM.from_pretrained(checkpoint.folder),
        MistralTokenizer.from_file(path),
    )
    messages = for_openai(CHATS["text"])
    ids = their_ids(tokenizer, messages)
    expected = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=TOKENS)[0, len(ids) :].tolist()
    with Stack(in_mistral_layout(checkpoint, tmp_path).folder, "--dtype", "float32") as stack:
        assert token_ids(stack.chat_over_grpc(for_renderer(CHATS["text"]), max_tokens=TOKENS)) == expected
        assert stack.chat(messages, max_tokens=TOKENS).choices[0].message.content == tokenizer.decode(expected)


def test_mistrals_layout_reads_as_the_same_model(tiny):
    ours, theirs = weights_of(tiny.native), weights_of(tiny.checkpoint)
    assert ours.sources.keys() == theirs.sources.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours.sources)
    assert (tiny.native.model_type, tiny.native.tower_type) == (tiny.checkpoint.model_type, "pixtral")
    assert tiny.native.text_config["vocab_size"] == VOCABULARY


def test_token_ids_with_an_image_are_served_without_a_tokenizer(tiny):
    renderer = Renderer(tiny.native, Settings("", skip_tokenizer_init=True))
    response = renderer.render(RenderRequest(token_ids=(1, 3, 10, 4), media=(media(CAT),)))
    assert list(response.prompt.token_ids) == tiny.prompt_ids([("user", CAT)], "mistral")
    assert response.stop_token_ids == (2,)


def test_older_configs_and_inner_weight_names_give_the_same_model(tiny, tmp_path):
    folder, config = shutil.copytree(tiny.checkpoint.folder, tmp_path / "copy"), tiny.checkpoint.json("config.json")
    for part in config["text_config"], config["vision_config"]:
        part["rope_theta"] = part.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "4.50.0"}))
    (folder / "processor_config.json").unlink()
    save_file(tiny.model.state_dict(), folder / "model.safetensors")
    older = Checkpoint(folder)

    chat, tile = for_renderer(CHATS["turns"]), Tile(torch.randint(256, (16, 24, 3), dtype=torch.uint8), 0)
    assert Renderer(older).render(chat) == Renderer(tiny.checkpoint).render(chat)
    towers = [Family.of(each).tower(weights_of(each)) for each in (older, tiny.checkpoint)]
    assert torch.equal(*(tower.forward([tile]) for tower in towers))
    decoders = [Family.of(each).decoder(weights_of(each)) for each in (older, tiny.checkpoint)]
    assert decoders[0].config == decoders[1].config
    assert torch.equal(*(decoder.logits(decoder.table[:3]) for decoder in decoders))


@pytest.mark.parametrize("apply_scale", [False, True])
def test_ministral_3_in_mistrals_layout_equals_transformers_past_its_original_context(tmp_path_factory, apply_scale):
    original = {"original_max_position_embeddings": 32}
    rope = original | {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "beta_fast": 4.0, "beta_slow": 0.5}
    rope |= {"llama_4_scaling_beta": 0.3} | ({} if apply_scale else {"mscale": 1.0, "mscale_all_dim": 1.0})
    text = {"model_type": "ministral3", "rope_parameters": rope, "max_position_embeddings": 512}
    checkpoint = tiny_pixtral(tmp_path_factory.mktemp("transformers"), 2, tied=True, **text)
    yarn = original | {"factor": 16, "beta": 4, "alpha": 0.5, "apply_scale": apply_scale}
    params = {"yarn": yarn, "llama_4_scaling": original | {"beta": 0.3}, "tied_embeddings": True}
    native = in_mistral_layout(checkpoint, tmp_path_factory.mktemp("own"), max_position_embeddings=512, **params)
    expected = Tiny(2, checkpoint, native).answer(CHATS["one"], "mistral")
    assert len(expected.prompt_ids) > 3 * 32

    ours = Batches(native, kv_cache_mb=1)
    decoder, logits = ours.engine.decoder, []
    decoder.logits = lambda x, head=decoder.logits: logits.extend(head(x)) or head(x)
    chat = for_renderer(CHATS["one"])
    assert ours.run([(ours.renderer.render(chat).prompt, chat.media)], len(expected.token_ids)) == [expected.token_ids]
    torch.testing.assert_close(logits[0], expected.logits[0], atol=2e-4, rtol=1e-4)


def test_mistrals_files_are_part_of_the_fingerprint(tiny, tmp_path):
    folder = shutil.copytree(tiny.native.folder, tmp_path / "copy")
    seen = [Checkpoint(folder).fingerprint]
    for name in ("params.json", "tekken.json"):
        (folder / name).write_text((folder / name).read_text() + " ")
        seen.append(Checkpoint(folder).fingerprint)
    assert seen[0] == tiny.native.fingerprint
    assert len(set(seen)) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe": {"num_experts": 8}}, "'moe', which is not supported"),
        ({"quantization": {"qformat_weight": "int3"}}, "int3"),
        ({"vision_encoder": {"hidden_size": 32}}, "params.json lacks 'intermediate_size'"),
    ],
)
def test_params_that_cannot_be_served_stop_the_start(tiny, tmp_path, change, message):
    folder = shutil.copytree(tiny.native.folder, tmp_path / "copy")
    (folder / "params.json").write_text(json.dumps(tiny.native.json("params.json") | change))
    with pytest.raises(StartupError, match=message):
        weights_of(Checkpoint.find(str(folder)))


@pytest.mark.parametrize("both", [False, True])
def test_one_set_of_weights_is_downloaded(tiny, tmp_path, monkeypatch, both):
    repository = [*tiny.native.folder.iterdir(), *(tiny.checkpoint.folder.iterdir() if both else ())]

    def download(_, allow_patterns, **__):
        for path in repository:
            if any(map(path.match, allow_patterns)):
                shutil.copy(path, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    found = Checkpoint.find("maker/model")
    assert found.fingerprint == (tiny.checkpoint if both else tiny.native).fingerprint
    assert sorted(tmp_path.glob("*.safetensors")) == found.weight_files


def test_rendering_loads_no_torch_in_either_mode(tiny):
    code = f"""
import sys
from foveal.checkpoint import Checkpoint, import_transformers_without_torch
import_transformers_without_torch()
from foveal.services.renderer.renderer import Renderer
from foveal.settings import Settings
for folder in {str(tiny.checkpoint.folder)!r}, {str(tiny.native.folder)!r}:
    for mode in "hf", "mistral":
        Renderer(Checkpoint.find(folder), Settings("", tokenizer_mode=mode))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
