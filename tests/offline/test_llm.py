"""`foveal.LLM` as vLLM's users call it, against transformers."""

import re
import shutil

import numpy as np
import peft
import pytest
import torch

from foveal import LLM, SamplingParams
from foveal.errors import BadMedia, InvalidRequest, StartupError
from support.chats import for_openai
from support.images import image_part, photo, saved, text_part
from support.mistral import tiny_pixtral
from support.qwen import QwenReference, tiny_qwen
from support.reference import Reference
from support.videos import Frames

CAT, ROCKET = photo("chelsea"), photo("rocket", (90, 200))
GREEDY = SamplingParams(temperature=0, max_tokens=8)
TURNS = [("user", CAT, ROCKET, "Compare them.")]
TEXT = "<|im_start|>User:<image><image>Compare them.<end_of_utterance>\nAssistant:"


@pytest.fixture(scope="module")
def reference(tiny_vlm):
    return Reference(tiny_vlm)


@pytest.fixture(scope="module")
def expected(reference):
    return reference.answer(TURNS, 8)


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    limits = {"max_model_len": 1024, "limit_mm_per_prompt": {"image": 2}, "max_num_seqs": 4}
    with LLM(tiny_vlm.folder, dtype=torch.float32, trust_remote_code=True, tensor_parallel_size=1, **limits) as llm:
        yield llm


def with_images(images, **fields):
    return {"prompt": TEXT, "multi_modal_data": {"image": images}, **fields}


def ids(results):
    return [result.outputs[0].token_ids for result in results]


def check(results, expected):
    assert results
    for result in results:
        assert result.prompt_token_ids == expected.prompt_ids
        assert (result.outputs[0].token_ids, result.outputs[0].text) == (expected.token_ids, expected.text)


def test_text_and_token_ids_with_images_in_any_form_equal_transformers(llm, expected, tmp_path):
    ROCKET.save(tmp_path / "rocket.png")
    data = {"multi_modal_data": {"image": [CAT, ROCKET]}}
    results = llm.generate(
        [
            with_images([CAT, ROCKET]),
            with_images([np.array(CAT), torch.tensor(np.array(ROCKET)).permute(2, 0, 1) / 255]),
            with_images((saved(CAT), tmp_path / "rocket.png")),
            {"prompt_token_ids": llm.get_tokenizer().encode(TEXT), **data},
            {"prompt_token_ids": torch.tensor(expected.prompt_ids), **data},
        ],
        GREEDY,
    )
    check(results, expected)
    assert [result.prompt for result in results] == [TEXT, TEXT, TEXT, None, None]
    assert results[0].outputs[0].finish_reason == "length"


def test_chat_takes_one_conversation_or_several_with_urls_or_pil_images(llm, expected):
    pil = [{"type": "image_pil", "image_pil": CAT}, {"image_pil": ROCKET}, "Compare them."]
    mixed = [pil[0], image_part(ROCKET), text_part("Compare them.")]
    (one,) = llm.chat(for_openai(TURNS), GREEDY)
    check([one, *llm.chat([[{"role": "user", "content": parts}] for parts in (pil, mixed)], GREEDY)], expected)
    assert one.prompt.endswith("Compare them.<end_of_utterance>\nAssistant:")
    assert pil[0]["image_pil"] is CAT


def test_processor_options_hold_for_one_request_or_as_a_default(llm, tiny_vlm, reference):
    options = {"do_image_splitting": False}
    whole = reference.answer(TURNS, 8, **options)
    check(llm.generate(with_images([CAT, ROCKET], mm_processor_kwargs=options), GREEDY), whole)
    check(llm.chat(for_openai(TURNS), GREEDY, mm_processor_kwargs=options), whole)
    with LLM(tiny_vlm.folder, dtype="float", mm_processor_kwargs=options) as other:
        check(other.generate(with_images([CAT, ROCKET]), GREEDY), whole)


def features(reference, image, **options):
    with torch.no_grad():
        pixels = reference.processor.image_processor(image, return_tensors="pt", **options)
        return reference.model.get_image_features(**pixels).pooler_output[0]


def test_embeddings_in_any_form_skip_the_tower_and_equal_transformers(llm, reference, expected):
    encoder = llm._runtime.services().encoder
    before = encoder.counters()
    cat, rocket = features(reference, CAT), features(reference, ROCKET)
    each = [{"image_embeds": cat, "image_size": CAT.size}, {"image_embeds": rocket.numpy(), "image_size": ROCKET.size}]
    both = {"image_embeds": [cat, rocket], "image_sizes": [CAT.size, ROCKET.size]}
    check(llm.generate([with_images(each, cache_salt="a"), with_images(both, cache_salt="b")], GREEDY), expected)
    parts = [*({"type": "image_embeds", "image_embeds": item} for item in each), "Compare them."]
    check(llm.chat([{"role": "user", "content": parts}], GREEDY), expected)

    whole = torch.stack([features(reference, image, do_image_splitting=False) for image in (CAT, ROCKET)])
    results = llm.generate([with_images(whole), with_images(list(whole), cache_salt="c")], GREEDY)
    check(results, reference.answer(TURNS, 8, do_image_splitting=False))
    after = encoder.counters()
    assert after["items_requested"] > before["items_requested"]
    assert (after["items_decoded"], after["tiles_encoded"]) == (before["items_decoded"], before["tiles_encoded"])


def test_qwen_takes_videos_and_embeddings_end_to_end_with_their_grids(tmp_path):
    checkpoint = tiny_qwen(tmp_path, "Qwen3VL")
    reference, video = QwenReference(checkpoint), Frames([CAT.rotate(30 * n).resize((96, 64)) for n in range(4)], 0.5)
    inputs = reference.inputs(TURNS)
    with torch.no_grad():
        seen = reference.model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    embeds = torch.cat([seen.pooler_output, *seen.deepstack_features], 1)
    frame = "<|im_start|>user\n{}Compare them.<|im_end|>\n<|im_start|>assistant\n".format
    with LLM(tmp_path, dtype="float32") as llm:
        data = {"image": {"image_embeds": embeds, "image_grid_thw": inputs["image_grid_thw"]}}
        prompt = {"prompt": frame("<|vision_start|><|image_pad|><|vision_end|>" * 2), "multi_modal_data": data}
        check(llm.generate(prompt, GREEDY), reference.answer(TURNS, 8))

        forms = [
            (video.images, {"fps": 0.5}),
            [(np.stack(video.images), {"timestamps": np.array(video.times)})],
            (video.images, {"fps": 30, "frames_indices": [0, 60, 120, 180], "total_num_frames": 240}),
        ]
        text = frame("<|vision_start|><|video_pad|><|vision_end|>")
        results = llm.generate([{"prompt": text, "multi_modal_data": {"video": form}} for form in forms], GREEDY)
        check(results, reference.answer([("user", video, "Compare them.")], 8))


def test_a_uuid_stands_for_an_item_of_an_earlier_prompt_even_in_one_list(llm, expected):
    uuids = {"multi_modal_uuids": {"image": ["cat", "rocket"]}}
    prompts = [with_images([CAT, ROCKET], **uuids), with_images([None, ROCKET], **uuids), {"prompt": TEXT, **uuids}]
    check(llm.generate(prompts, GREEDY), expected)
    parts = [{"type": "image_pil", "image_pil": None, "uuid": "cat"}, {"image_pil": ROCKET}, "Compare them."]
    check(llm.chat([{"role": "user", "content": parts}], GREEDY), expected)


def test_an_adapter_is_picked_by_name_for_each_prompt(tiny_vlm, expected, tmp_path):
    adapted = Reference(tiny_vlm)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=r".*text_model.*_proj", r=4, init_lora_weights=False)
    adapted.model = peft.get_peft_model(adapted.model, config)
    adapted.model.save_pretrained(tmp_path, save_embedding_layers=False)
    tuned = adapted.answer(TURNS, 8).token_ids
    assert tuned != expected.token_ids
    with LLM(tiny_vlm.folder, dtype="float32", enable_lora=True, lora_modules={"tuned": tmp_path}) as llm:
        results = llm.generate([with_images([CAT, ROCKET])] * 2, GREEDY, lora_request=["tuned", None])
        assert ids(results) == [tuned, expected.token_ids]
        assert ids(llm.chat(for_openai(TURNS), GREEDY, lora_request="tuned")) == [tuned]


def test_without_a_tokenizer_ids_go_in_and_out(tiny_vlm, llm):
    prompt = {"prompt_token_ids": [5, 600, 7000]}
    with LLM(tiny_vlm.folder, dtype="float32", skip_tokenizer_init=True) as bare:
        (result,) = bare.generate(prompt, GREEDY)
        assert (ids([result]), result.outputs[0].text) == (ids(llm.generate(prompt, GREEDY)), "")
        for call in (lambda: bare.generate("Hello"), bare.get_tokenizer):
            with pytest.raises(InvalidRequest, match=r"skip.tokenizer.init"):
                call()


def test_a_long_list_keeps_its_order_with_parameters_for_each_prompt(llm):
    prompts = [f"Number {n} is" for n in range(30)]
    params = [SamplingParams(temperature=0, max_tokens=1 + n % 5) for n in range(30)]
    alone = [llm.generate(*pair, use_tqdm=False)[0] for pair in zip(prompts, params, strict=True)]
    assert ids(llm.generate(prompts, params)) == ids(alone)
    assert llm.generate([]) == llm.chat([]) == []


def test_sampling_has_vllms_defaults_seeds_and_stops(llm, tiny_vlm):
    first, second = ids(llm.generate(["Hello"] * 2))
    assert len(first) == 16
    assert first != second
    assert len({tuple(x) for x in ids(llm.generate(["Hello"] * 2, SamplingParams(seed=3)))}) == 1

    answer = llm.generate("Hello", GREEDY)[0].outputs[0]
    stop = llm.get_tokenizer().decode(answer.token_ids[3])
    by_text, by_id = llm.generate(
        ["Hello"] * 2,
        [SamplingParams(temperature=0, stop=stop), SamplingParams(temperature=0, stop_token_ids=answer.token_ids[3:4])],
    )
    for stopped in (by_text.outputs[0], by_id.outputs[0]):
        assert (stopped.text, stopped.finish_reason) == (answer.text[: answer.text.index(stop)], "stop")


def test_vllms_arguments_are_taken_where_they_change_nothing(tiny_vlm, expected):
    sampling = SamplingParams(
        temperature=0, max_tokens=8, best_of=1, use_beam_search=False, min_tokens=0, logprobs=None
    )
    arguments = {"gpu_memory_utilization": 1, "config_format": "mistral", "load_format": "mistral"}
    arguments |= {"enable_prefix_caching": False, "swap_space": 0, "compilation_config": {"level": 3}}
    arguments |= {"served_model_name": ["a,b", "c"], "pipeline_parallel_size": 1, "tokenizer": None}
    with LLM(tiny_vlm.folder, dtype="float32", **arguments) as llm:
        assert ids(llm.generate(with_images([CAT, ROCKET]), sampling)) == [expected.token_ids]
        assert llm._settings.names == ["a,b", "c"]
    with pytest.raises(InvalidRequest, match="use_beam_search is not supported"):
        SamplingParams(use_beam_search=True)


def test_a_revision_picks_its_snapshot_from_the_hubs_cache(tiny_vlm, expected, tmp_path, monkeypatch):
    repository = tmp_path / "models--tests--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "v2").write_text("a" * 40)
    shutil.copytree(tiny_vlm.folder, repository / "snapshots" / ("a" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with LLM("tests/tiny", revision="v2", dtype="float32") as llm:
        check(llm.chat(for_openai(TURNS), GREEDY), expected)
    with pytest.raises(StartupError):
        LLM("tests/tiny")


def test_one_size_makes_a_tensor_of_tiles_one_image_and_no_tiles_is_refused(llm, reference):
    def prompt(tiles):
        data = {"image": {"image_embeds": tiles, "image_sizes": [CAT.size]} if len(tiles) else {"image_embeds": tiles}}
        return {"prompt": "<image>What is it?", "multi_modal_data": data}

    tiles = features(reference, CAT).view(-1, 16, 48)
    from_pixels = llm.generate({"prompt": "<image>What is it?", "multi_modal_data": {"image": CAT}}, GREEDY)
    assert ids(llm.generate(prompt(tiles), GREEDY)) == ids(from_pixels)
    with pytest.raises(InvalidRequest, match="has no embeddings"):
        llm.generate(prompt(tiles[:0]), GREEDY)


def test_an_answer_ends_with_the_context(llm):
    params = [SamplingParams(max_tokens=most, ignore_eos=True) for most in (5000, None)]
    for result in llm.generate([{"prompt_token_ids": [9] * 1020}] * 2, params):
        assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (4, "length")


def test_the_progress_bar_counts_prompts_unless_it_is_turned_off(llm, capsys):
    llm.generate(["a", "b", "c"], GREEDY)
    assert "3/3" in capsys.readouterr().err
    llm.generate("a", GREEDY, use_tqdm=False)
    assert not capsys.readouterr().err


def test_the_callers_tokenizer_is_not_the_renderers(llm, expected):
    llm.get_tokenizer()(["a b c d"], truncation=True, max_length=2)
    check(llm.chat(for_openai(TURNS), GREEDY), expected)


async def test_it_runs_inside_an_event_loop(tiny_vlm, expected):
    with LLM(str(tiny_vlm.folder), dtype="float32") as llm:
        check(llm.chat(for_openai(TURNS), GREEDY), expected)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1, 2], "prompt_token_ids"),
        ({"promt": "a"}, "no key 'promt'"),
        ({"prompt_token_ids": [1.5]}, "whole numbers"),
        ({"prompt_token_ids": [10**7]}, "between 0 and"),
        ({"prompt": "a", "multi_modal_data": {"images": CAT}}, "image, video, audio"),
        ({"prompt": "a", "multi_modal_data": {"audio": (np.zeros(99), 8000)}}, "takes no audio"),
        (with_images(CAT), "2 image placeholders but 1"),
        (with_images([CAT] * 3), "limit is 2"),
        (with_images([CAT, b"junk"]), r"multi_modal_data.image\[1\] is damaged"),
        (with_images([CAT, CAT], mm_processor_kwargs={"crops": 3}), "no option 'crops'"),
        (with_images([CAT, CAT], multi_modal_uuids={"image": "one"}), "each of the prompt's 2 images"),
        (with_images([CAT, None], multi_modal_uuids={"image": [None, "new"]}), "uuid is not known"),
        (with_images([CAT, torch.full((16, 48), torch.nan)]), "not finite"),
        (with_images([CAT, {"image_embeds": torch.randn(15, 48), "image_size": (9, 9)}]), "has 15 embeddings"),
    ],
)
def test_a_bad_prompt_is_named_and_the_next_call_works(llm, prompt, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        llm.generate(["Hello", prompt], GREEDY, use_tqdm=False)
    assert caught.value.__notes__ == ["This is the prompt at index 1."]
    assert isinstance(caught.value, ValueError)
    assert len(llm.generate("Hello", GREEDY, use_tqdm=False)[0].outputs[0].token_ids) == 8


def test_a_refusal_is_not_reworded_by_code_that_catches_value_errors(llm, tmp_path):
    def chat(part):
        return lambda: llm.chat([{"role": "user", "content": [part]}])

    video = {"prompt": "a", "multi_modal_data": {"video": ([CAT], {"rate": 1})}}
    for call, message in [
        (chat({"type": "text", "text": "a", "audio": "x"}), "The field audio is not supported"),
        (chat({"image_url": {"url": (tmp_path / "a.png").as_uri()}}), r"The image at \S+ is a file outside"),
        (chat({"image_url": {"url": "http:///a.png"}}), r"The image at \S+ must be a data, http or https URL"),
        (lambda: llm.generate(video), r"The video at \S+ has the unknown metadata 'rate'"),
    ]:
        with pytest.raises(InvalidRequest) as caught:
            call()
        assert re.match(message, caught.value.message)


def test_bad_calls_say_what_is_wrong(llm):
    for call, error, message in [
        (lambda: llm.generate(["a", "b"], [GREEDY]), InvalidRequest, "2 prompts, but sampling_params is a list of 1"),
        (lambda: llm.generate("a", {"temperature": 0}), InvalidRequest, "must be a SamplingParams"),
        (lambda: llm.generate("a", lora_request="absent"), InvalidRequest, "lora_modules"),
        (lambda: llm.chat("Hello"), InvalidRequest, "list of messages"),
        (lambda: llm.chat([{"role": "cat", "content": "a"}]), InvalidRequest, r"messages\[0\].role"),
        (lambda: llm.chat([{"role": "user", "content": [CAT]}]), InvalidRequest, "image_pil"),
        (lambda: llm.chat([{"role": "user", "content": [{"image_pil": 3}]}]), BadMedia, r"content\[0\] must be a PIL"),
        (lambda: SamplingParams(top_p=2), InvalidRequest, "top_p must be between"),
        (lambda: SamplingParams(top_k=2.5), InvalidRequest, "whole number"),
        (lambda: SamplingParams(stop=[7]), InvalidRequest, "stop_token_ids"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_model_length": 9}, TypeError, "no argument 'max_model_length'.*max_model_len"),
        ({"port": 1}, TypeError, "no argument 'port'"),
        ({"pipeline_parallel_size": 2}, StartupError, "pipeline_parallel_size=2 is not supported"),
        ({"kv_cache_dtype": "int4"}, StartupError, "kv_cache_dtype must be one of auto, int8"),
        ({"tokenizer": "another"}, StartupError, "tokenizer is supported only with a GGUF model"),
        ({"dtype": "int8"}, StartupError, "dtype must be one of"),
        ({"max_model_len": 1.5}, StartupError, "max_model_len cannot be 1.5"),
        ({"limit_mm_per_prompt": {"images": 1}}, StartupError, "limit_mm_per_prompt"),
        ({"max_model_len": 10**6}, StartupError, "the model's context is 8192"),
    ],
)
def test_bad_arguments_say_what_is_wrong(tiny_vlm, arguments, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny_vlm.folder, **arguments)


def test_mistrals_tokenizer_renders_and_is_given_out(tmp_path):
    tiny_pixtral(tmp_path, 1)
    messages = [{"role": "user", "content": "Hello"}]
    with LLM(tmp_path, tokenizer_mode="mistral") as llm:
        (result,) = llm.chat(messages, GREEDY)
        assert result.prompt_token_ids == llm.get_tokenizer().apply_chat_template(messages)["input_ids"]
        assert result.prompt == "<s>[INST]Hello[/INST]"
