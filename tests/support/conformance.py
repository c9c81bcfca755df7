"""A tiny checkpoint of each kind of model, the chats that it takes, and transformers' answers to them.

Answers are compared with their log probabilities, which show a stale key or state long before it changes a token.
"""

import random
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from foveal.families import Family
from foveal.records import EncodeRequest, GenerateRequest, Sampling, item_id
from foveal.services.encoder.decoding.content import content_of
from foveal.services.llm.engine import Engine
from foveal.services.renderer.renderer import Renderer
from foveal.settings import Settings
from support import gemma4
from support.batches import weights_of
from support.gemma4 import kind_of, tiny_gemma4
from support.images import image_part, photo, text_part
from support.published import CONFIG, IMAGES, MODELS
from support.published_runs import _model_class, changed, write
from support.reference import greedy
from support.sounds import babble, for_renderer, input_audio
from support.videos import Frames

TOKENS = 12
CAT = photo("chelsea", (230, 150))
CHATS = {
    "image": [("user", CAT, "Describe this image.")],
    "another question": [("user", CAT, "Is it asleep?")],
    "next turn": [("user", CAT, "Describe this image."), ("assistant", "A cat."), ("user", "Whose?")],
    "video": [("user", "Watch.", Frames([photo("coffee").crop((30 * i, 0, 30 * i + 130, 90)) for i in range(4)]), "?")],
    "audio": [("user", babble(0.9), "What is said?")],
    "text": [("user", "Hi")],
}
GLM_VIDEO = "<|begin_of_video|><|video|><|end_of_video|>"
_CAPTION = "A cat lies on a rug by the fire, with one eye open. "  # A model without a tower gets this for the image.

# Like Qwen3.5's, it opens the reasoning in the prompt, and leaves that out of earlier turns.
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else placeholders[part.type] }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant\n<think>\n{% endif %}"
)
# Two heads of keys can be split among shards. A tied head would only repeat the last token.
_DECODER = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": False}
_DECODER |= {"max_position_embeddings": 1024}
# A low theta, so that every frequency turns enough for its axis to matter. Six states fit in a MiB.
_HYBRID = {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("linear", "full", "linear", "linear", "full")],
    "attention_bias": True,
    "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 48,
}
_SHORT_HYBRID = _HYBRID | {"num_hidden_layers": 2, "layer_types": _HYBRID["layer_types"][:2]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}
_MROPE = {"rope_theta": 50.0, "rope_scaling": {"mrope_section": [8, 4, 4]}}
_QWEN_IMAGES = {"size": {"shortest_edge": 4 * 32**2, "longest_edge": 60 * 32**2}}
_MINICPM = {"images": {"scale_resolution": 140}, "vision": {"hidden_size": 32}}


def _tiny(name, text, folder, images=None, vision=None, **placeholders):
    model = MODELS[name]
    text = _DECODER | text
    config = {"tie_word_embeddings": False} | ({"text_config": text} if "text_config" in model.files[CONFIG] else text)
    changes = {CONFIG: config | ({"vision_config": vision} if vision else {})} | ({IMAGES: images} if images else {})
    checkpoint = write(changed(model, changes), folder)
    placeholders |= model.placeholders
    (folder / "chat_template.jinja").write_text(f"{{% set placeholders = {placeholders} %}}{_TEMPLATE}")
    # A slow decay, so that a recurrent state remembers the whole prompt.
    path = folder / "model.safetensors"
    save_file({key: x - 4 if "A_log" in key else x for key, x in load_file(path).items()}, path, {"format": "pt"})
    return checkpoint


BUILDERS = {
    "qwen3_5": partial(_tiny, "Qwen3.5-4B", _HYBRID, images=_QWEN_IMAGES),
    "qwen3_5_moe": partial(_tiny, "Qwen3.5-35B-A3B", _SHORT_HYBRID | _EXPERTS, images=_QWEN_IMAGES),
    "qwen3_5_moe_text": partial(_tiny, "Qwen3.5-35B-A3B, text only", _SHORT_HYBRID | _EXPERTS),
    "qwen3_vl_moe": partial(_tiny, "Qwen3-VL-30B-A3B-Instruct", _EXPERTS | _MROPE, images=_QWEN_IMAGES),
    "qwen3_moe": partial(_tiny, "Qwen3-30B-A3B", _EXPERTS),
    "minicpmv4_6": partial(_tiny, "MiniCPM-V-4.6", _SHORT_HYBRID, **_MINICPM),
    "minicpmv4_7": partial(_tiny, "MiniCPM-V-4.7-1B", _SHORT_HYBRID, **_MINICPM),
    "gemma4_e2b": partial(tiny_gemma4, name=gemma4.SMALL),
    "gemma4_moe": partial(tiny_gemma4, name=gemma4.EXPERTS),
    "gemma4_dense": partial(tiny_gemma4, name=gemma4.EXPERTS, enable_moe_block=False),
    "gemma4_unified": partial(tiny_gemma4, name=gemma4.UNIFIED),
    "ministral3": partial(
        _tiny,
        "Ministral-3-3B",
        {"rope_parameters": {"original_max_position_embeddings": 64}},  # The prompts pass it, so queries are scaled.
        images={"size": {"longest_edge": 224}},
    ),
    "glm_ocr": partial(
        _tiny,
        "GLM-OCR",
        {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}},
        images={"size": {"longest_edge": 60000}},
        video=GLM_VIDEO,
    ),
    "paddleocr_vl": partial(_tiny, "PaddleOCR-VL", _MROPE, images={"min_pixels": 6000, "max_pixels": 30000}),
    "lighton_ocr": partial(_tiny, "LightOnOCR-2-1B", {}, images={"size": {"longest_edge": 224}}),
    "deepseek_ocr2": partial(
        _tiny,
        "DeepSeek-OCR-2",
        {"hidden_size": 128, "num_key_value_heads": 4},
        # Attention over the whole grid is slow, and test_ocr.py has it.
        vision={"sam_config": {"num_hidden_layers": 1, "global_attn_indexes": []}},
    ),
}


class Case:
    """A checkpoint, with a request for each chat that it takes and transformers' answer to it."""

    def __init__(self, name, folder, checkpoint=None):
        self.name = name
        self.checkpoint = checkpoint = checkpoint or BUILDERS[name](folder=folder)
        self.renderer = Renderer(checkpoint)
        self.tower = Family.of(checkpoint).tower(weights_of(checkpoint))
        self.embeddings = {}  # By item.
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        # The engine finds the ends of messages by this stop token.
        self.stop = self.tokenizer.convert_tokens_to_ids("<turn|>" if "gemma" in name else "<|im_end|>")

        taken = {modality.word for modality in self.renderer.prompter.placeholders}
        self.chats = {key: chat for key, chat in CHATS.items() if key in taken or key not in ("video", "audio")}
        if not taken:
            self.chats = {key: list(map(_captioned, chat)) for key, chat in self.chats.items()}
        self.requests = {key: self._request(chat) for key, chat in self.chats.items()}
        reference = self.load_reference()
        answers = {key: self._greedy(reference, key) for key in self.chats}
        self.expected = {key: _with_logprobs(answer) for key, answer in answers.items()}
        self.first_logprobs = [answer.logits[0].log_softmax(-1) for answer in answers.values()]
        self.answers = list(self.expected.values())

    def load_reference(self):
        return _model_class(self.checkpoint).from_pretrained(self.checkpoint.folder, dtype=torch.float32)

    def _greedy(self, reference, key):
        answer = greedy(reference, self.tokenizer, self.inputs(self.chats[key]), TOKENS, eos_token_id=self.stop)
        assert answer.prompt_ids == list(self.requests[key].prompt.token_ids)
        return answer

    def save_adapter(self, folder):
        """Adapt every projection of the decoder outside its experts, and return peft's answer about the image."""
        torch.manual_seed(1)
        targets = r"(model|.*language_model)\.layers\.\d+\.(self_attn|linear_attn|mlp)\.\w+_proj(_\w+)?"
        lora = peft.LoraConfig(target_modules=targets, r=3, init_lora_weights=False)
        adapted = peft.get_peft_model(self.load_reference(), lora)
        adapted.save_pretrained(folder, save_embedding_layers=False)
        return _with_logprobs(self._greedy(adapted, "image"))

    def inputs(self, chat):
        messages = [
            {"role": role, "content": [text_part(x) if isinstance(x, str) else {"type": kind_of(x)} for x in parts]}
            for role, *parts in chat
        ]
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        media = {}
        for item in (x for _, *parts in chat for x in parts if not isinstance(x, str)):
            media |= for_processor(item)  # No chat has two items of one kind.
        return self.processor(text=[text], return_tensors="pt", **media)

    def _request(self, chat):
        given = for_renderer(chat)
        sampling = Sampling(temperature=0, max_tokens=TOKENS, logprobs=0, stop_token_ids=(self.stop,))
        return GenerateRequest(self.renderer.render(given).prompt, given.media, sampling=sampling)

    def embeddings_of(self, media, plan):
        if (key := item_id(media, plan)) not in self.embeddings:
            self.embeddings[key] = self.tower.forward(self.tower.tiles(content_of(EncodeRequest(media, plan)), plan))
        return self.embeddings[key]


def _with_logprobs(answer):
    logprobs = answer.logits.log_softmax(-1)[range(len(answer.token_ids)), answer.token_ids]
    return answer.token_ids, pytest.approx(logprobs.tolist(), abs=2e-4)


def _captioned(turn):
    role, *parts = turn
    return role, "".join(part if isinstance(part, str) else _CAPTION for part in parts)


def for_openai(chat):
    def part(given):
        if isinstance(given, str):
            return text_part(given)
        if kind_of(given) == "video":
            frames = [image_part(image)["image_url"]["url"] for image in given.images]
            return {"type": "video", "video": frames, "fps": given.fps}
        return input_audio(given.wav) if kind_of(given) == "audio" else image_part(given)

    return [{"role": role, "content": list(map(part, parts))} for role, *parts in chat]


def for_processor(item):
    if kind_of(item) == "image":
        return {"images": [item]}
    if kind_of(item) == "audio":
        return {"audio": [item.samples]}
    frames = len(item.images)
    metadata = VideoMetadata(frames, item.fps, frames_indices=list(range(frames)))
    return {"videos": [np.stack(item.images)], "video_metadata": [metadata], "do_sample_frames": False}


def sampled(request, **sampling):
    return replace(request, sampling=replace(request.sampling, **sampling))


class Server:
    """An engine whose embeddings arrive a few at a time, between steps."""

    def __init__(self, case, **settings):
        defaults = {"dtype": "float32", "kv_cache_mb": 2, "state_cache_mb": 4, "max_num_seqs": 8, "max_model_len": 512}
        self.case = case
        self.engine = Engine(case.checkpoint, Settings("", **defaults | settings), self._fetch)
        self.pieces = []
        self.fetches = 0

    def _fetch(self, sequence, fetch):
        self.fetches += 1
        embeddings = self.case.embeddings_of(sequence.request.media[fetch.span.media_index], fetch.span.plan)
        self.pieces += [(fetch, piece) for piece in embeddings[fetch.start :].split(len(embeddings) // 4 + 1)]

    def fail_every_third_step(self):
        """Such a step raises after it has written to the cache. The result lists the batches that have failed."""
        run, failures = self.engine.runner.run, []

        def unreliable(batch, *tokens):
            hidden = run(batch, *tokens)
            if len(batch) > 1 and self.engine.steps % 3 == 0:
                failures.append(batch)
                raise MemoryError
            return hidden

        self.engine.runner.run = unreliable
        return failures

    def generate(self, requests, every=0):
        """Each choice's tokens and their log probabilities. A new request arrives after each `every` steps."""
        scheduler = self.engine.scheduler
        arriving = [self.engine.prepare(request) for request in requests]
        answers = {sequence: ([], []) for first in arriving for sequence in (first, *first.followers)}
        for steps in count():
            while arriving and steps >= every * (len(requests) - len(arriving)):
                scheduler.add(arriving.pop(0))
            step = self.engine.step()
            for sequence, output in step or ():
                answers[sequence][0].extend(output.token_ids)
                answers[sequence][1].extend(entry.chosen.logprob for entry in output.logprobs)
            if self.pieces:
                self.engine.deliver(*self.pieces.pop(0))
            elif step is None and not arriving:
                break
        scheduler.pool.check([])
        if self.engine.cache_layout.states:
            scheduler.cache.states.pool.check([])
        self.cached = [sequence.cached_tokens for sequence in answers]
        return list(answers.values())


def right_in_part(server):
    """A stand-in for the scheduler's `choose_drafts`, whose drafts are the expected tokens with some mistakes."""
    case = server.case
    answers = {request.prompt.token_ids: case.expected[name][0] for name, request in case.requests.items()}
    chance = random.Random(0)

    def drafts(proposers, *_, **__):
        sequences = {sequence.proposer: sequence for sequence in server.engine.scheduler.running}
        for proposer, room in proposers:
            sequence = sequences[proposer]
            right = answers[sequence.request.prompt.token_ids][sequence.generated :][: min(room, 4)]
            yield [token if chance.random() < 0.7 else 7 for token in right]

    return drafts
