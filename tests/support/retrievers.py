"""Tiny random embedders, rerankers and late-interaction models, and transformers' results on them.

The files, keys, tensor names and prompts follow their authors' code and others' reports of the published checkpoints.
"""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from foveal.checkpoint import Checkpoint
from support.checkpoints import SMOLVLM, TINY_DECODER, save_random, tiny_smolvlm
from support.qwen import as_published, tiny_qwen

NAMES = (
    *("qwen3-embedding", "qwen3-reranker", "qwen3-reranker-seq-cls", "qwen3-vl-embedding", "qwen3-vl-reranker"),
    *("colqwen2", "colqwen2-hf", "colqwen2-adapter", "colqwen2.5-adapter", "colsmol"),
)
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
CANDIDATES = "Given a search query, retrieve relevant candidates that answer the query."
REPRESENT = "Represent the user's input."
_END = "<|endoftext|>"
_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_ANSWER = "<|im_end|>\n<|im_start|>assistant\n"
_NO_THOUGHT = "<think>\n\n</think>\n\n"
_QWEN_PAGE = f"<|im_start|>user\n{_IMAGE}Describe the image.<|im_end|>{_END}"
_SMOL_PAGE = "<|im_start|>User: Describe the image.<image><end_of_utterance>"
_SMOL_FILL = "<end_of_utterance>" * 10 + "\n"
_PACKAGES = {
    "LogitScore": "cross_encoder.modules.logit_score",
    "MultiVectorMask": "multi_vector_encoder.modules.multi_vector_mask",
}
_PROJECTIONS = "down_proj|gate_proj|up_proj|k_proj|q_proj|v_proj|o_proj"

_SHOW = (
    "{% macro show(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}{% endmacro %}"
    "{% macro said(role) %}{% for m in messages if m.role == role %}{{ show(m.content) }}{% endfor %}{% endmacro %}"
)
_CHAT = _SHOW + (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ show(m.content) }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like the published one, it takes only strings, sets `instruction` itself, and ends in a newline that Jinja drops.
_TEXT_PAIR = (
    "{% macro said(role) %}{% for m in messages if m.role == role %}{{ m.content }}{% endfor %}{% endmacro %}"
    f"{{% set instruction = said('system') or {WEB_SEARCH!r} %}}{_JUDGE}<Instruct>: {{{{ instruction }}}}\n"
    f"<Query>: {{{{ said('query') }}}}\n<Document>: {{{{ said('document') }}}}{_ANSWER}{_NO_THOUGHT}\n"
)
_VL_PAIR = (
    f"{_SHOW}{{% set given = namespace(instruction=said('system') or {CANDIDATES!r}) %}}"
    f"{_JUDGE}<Instruct>: {{{{ given.instruction }}}}<Query>:{{{{ said('query') }}}}\n"
    "<Document>:{{ said('document') }}<|im_end|>\n{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Retriever:
    """A checkpoint to serve, and its reference. A part is a string or a PIL image, and a side is a part or a list."""

    name: str
    folder: Path
    backbone: torch.nn.Module  # transformers' model without a head, with any adapter on it.
    head: torch.nn.Module | None = None

    @cached_property
    def processor(self):
        if self.name.startswith("colqwen2"):  # ColQwen2Processor would write the prompt itself.
            images = transformers.Qwen2VLImageProcessor.from_pretrained(self.folder)
            tokenizer = transformers.Qwen2Tokenizer.from_pretrained(self.folder)
            return transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor())
        is_text = self.name.startswith(("qwen3-embedding", "qwen3-reranker"))
        return (transformers.AutoTokenizer if is_text else transformers.AutoProcessor).from_pretrained(self.folder)

    def prompt(self, *parts, query=False, instruction=None):
        """The text before the tokenizer's post-processor, with one placeholder for each image."""
        text = _text(parts)
        if self.name == "qwen3-embedding":
            return f"Instruct: {instruction or WEB_SEARCH}\nQuery:{text}" if query or instruction else text
        if self.name == "qwen3-vl-embedding":
            return f"<|im_start|>system\n{instruction or REPRESENT}<|im_end|>\n<|im_start|>user\n{text}{_ANSWER}"
        if _images(parts):
            return _SMOL_PAGE if self.name == "colsmol" else _QWEN_PAGE
        fill = _SMOL_FILL if self.name == "colsmol" else _END * 10 + "\n" * (self.name == "colqwen2-hf")
        return f"Query: {text}{fill}" if query else text

    def pair_prompt(self, query, document, instruction=None):
        query, document = _text(_parts(query)), _text(_parts(document))
        if self.name == "qwen3-vl-reranker":
            return f"{_JUDGE}<Instruct>: {instruction or CANDIDATES}<Query>:{query}\n<Document>:{document}{_ANSWER}"
        middle = f"<Instruct>: {instruction or WEB_SEARCH}\n<Query>: {query}\n<Document>: {document}"
        return _JUDGE + middle + _ANSWER + _NO_THOUGHT

    def inputs(self, text, images=()):
        return self.processor(text=[text], return_tensors="pt", **({"images": list(images)} if images else {}))

    @torch.inference_mode()
    def states(self, text, images=()):
        """[tokens, hidden], after the final norm."""
        return self.backbone(**self.inputs(text, images)).last_hidden_state[0]

    @torch.inference_mode()
    def pool(self, text, images=(), dimensions=None):
        """A whole prompt's vector, its score as [1], or its vectors as [tokens, 128]."""
        states = self.states(text, images)
        if "reranker" in self.name:
            return self.head(states[-1]).sigmoid().numpy()
        return F.normalize(self.head(states) if self.head else states[-1, :dimensions], dim=-1).numpy()

    def embed(self, *parts, query=False, instruction=None, dimensions=None):
        return self.pool(self.prompt(*parts, query=query, instruction=instruction), _images(parts), dimensions)

    def score(self, query, document, instruction=None):
        """A reranker's probability, an embedder's cosine, or MaxSim."""
        query, document = _parts(query), _parts(document)
        if "reranker" in self.name:
            return self.pool(self.pair_prompt(query, document, instruction), _images([*query, *document])).item()
        products = self.embed(*query, query=True, instruction=instruction) @ self.embed(*document).T
        return float(products.max(1).sum() if products.ndim else products)


def tiny_retriever(name, folder):
    """An adapter's base model goes in a subfolder, as does the adapter."""
    assert name in NAMES
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    build = _late_interaction if name.startswith("col") else _qwen3_vl if "-vl-" in name else _qwen3
    return build(name, folder)


def _parts(side):
    return list(side) if isinstance(side, list | tuple) else [side]


def _text(parts):
    return "".join(part if isinstance(part, str) else _IMAGE for part in parts)


def _images(parts):
    return [part for part in parts if not isinstance(part, str)]


def _write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def _edit(folder, name, **fields):
    _write(folder, {name: Checkpoint(folder).json(name) | fields})


def _rewrite_tensors(folder, rename=lambda name: name, added=None, has_head=False):
    tensors = load_file(folder / "model.safetensors")
    kept = {rename(name): tensor.clone() for name, tensor in tensors.items() if has_head or name != "lm_head.weight"}
    save_file(kept | (added or {}), folder / "model.safetensors", {"format": "pt"})


def _modules(*folders):
    """modules.json, for modules in folders such as 1_Pooling."""
    kinds = {"": "Transformer"} | {path: path.partition("_")[2] for path in folders}
    types = {path: f"sentence_transformers.{_PACKAGES.get(kind, 'models')}.{kind}" for path, kind in kinds.items()}
    return [{"idx": i, "name": str(i), "path": path, "type": types[path]} for i, path in enumerate(types)]


def _append_end_token(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ending = processors.TemplateProcessing(f"$A {_END}", special_tokens=[(_END, tokenizer.token_to_id(_END))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), ending])
    tokenizer.save(str(folder / "tokenizer.json"))


def _judge(model, folder):
    """The head that gives a yes's logit less a no's, and its module's files. "y" and "n" stand for the words."""
    yes, no = map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, "yn")
    head = torch.nn.Linear(model.lm_head.in_features, 1, bias=False)
    head.weight.data = (model.lm_head.weight[yes] - model.lm_head.weight[no]).detach()[None]
    score = {"true_token_id": yes, "false_token_id": no}
    return head, {"modules.json": _modules("1_LogitScore"), "1_LogitScore/config.json": score}


def _qwen3(name, folder):
    tiny_qwen(folder, "Qwen2VL")  # For its tokenizer.
    (folder / "processor_config.json").unlink()
    _edit(folder, "tokenizer_config.json", processor_class=None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = transformers.Qwen3Config(
        **TINY_DECODER,
        head_dim=16,
        vocab_size=tokenizer.get_vocab_size(),
        eos_token_id=tokenizer.token_to_id("<|im_end|>"),
        tie_word_embeddings=name != "qwen3-embedding",  # The 8B embedder is untied, and yet has no head.
    )
    save_random(transformers.Qwen3ForCausalLM, config, folder)
    model = transformers.Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
    _write(folder, {"chat_template.jinja": _CHAT})
    if name == "qwen3-embedding":
        _rewrite_tensors(folder, lambda name: name.removeprefix("model."))
        _append_end_token(folder)
        modes = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
        prompts = {"query": f"Instruct: {WEB_SEARCH}\nQuery:", "document": ""}
        files = {
            "modules.json": _modules("1_Pooling", "2_Normalize"),
            "1_Pooling/config.json": {"word_embedding_dimension": 48, **modes, "include_prompt": True},
            "config_sentence_transformers.json": {"prompts": prompts, "default_prompt_name": None},
        }
        _write(folder, files)
        return Retriever(name, folder, model.model)
    head, files = _judge(model, folder)
    if name == "qwen3-reranker":
        text = {"method": "forward", "method_output_name": "logits"}
        modalities = {"text": text, "message": text | {"format": "flat"}}
        files["sentence_bert_config.json"] = {"modality_config": modalities, "module_output_name": "causal_logits"}
        _write(folder, files | {"chat_template.jinja": _TEXT_PAIR})
    else:
        _rewrite_tensors(folder, added={"score.weight": head.weight.data})
        _edit(folder, "config.json", architectures=["Qwen3ForSequenceClassification"], id2label={"0": "LABEL_0"})
    return Retriever(name, folder, model.model, head)


def _qwen3_vl(name, folder):
    tiny_qwen(folder, "Qwen3VL")
    model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    _write(folder, {"chat_template.jinja": _CHAT})
    arguments = {"add_generation_prompt": True}
    if name == "qwen3-vl-embedding":
        _rewrite_tensors(folder)
        _edit(folder, "config.json", tie_word_embeddings=True)
        _append_end_token(folder)
        head = None
        files = {
            "modules.json": _modules("1_Pooling", "2_Normalize"),
            "1_Pooling/config.json": {"embedding_dimension": 48, "pooling_mode": "lasttoken", "include_prompt": True},
            "config_sentence_transformers.json": {"prompts": {"default": REPRESENT}, "default_prompt_name": "default"},
        }
    else:
        head, files = _judge(model, folder)
        files["additional_chat_templates/reranker.jinja"] = _VL_PAIR
        arguments["chat_template"] = "reranker"
    _write(folder, files | {"sentence_bert_config.json": {"processing_kwargs": {"chat_template": arguments}}})
    return Retriever(name, folder, model.model, head)


def _late_interaction(name, folder):
    is_smol = name == "colsmol"
    has_adapter = is_smol or name.endswith("-adapter")
    version = "Qwen2_5_VL" if "2.5" in name else "Qwen2VL"
    base = folder / "base" if has_adapter else folder
    if is_smol:
        tiny_smolvlm(base, Checkpoint.find(SMOLVLM))
    elif name == "colqwen2-hf":
        tiny_qwen(base, "Qwen2VL")
    else:
        as_published(tiny_qwen(folder / "saved", version), base)
        shutil.rmtree(folder / "saved")
    backbone = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32).model
    head = torch.nn.Linear(48, 128)
    prefix = "linear" if is_smol else "embedding_proj_layer" if name == "colqwen2-hf" else "custom_text_proj"
    added = {f"{prefix}.{key}": tensor for key, tensor in head.state_dict().items()}
    if name == "colqwen2-hf":
        _rewrite_tensors(base, lambda name: f"vlm.{name}", added)
        config = {"model_type": "colqwen2", "architectures": ["ColQwen2ForRetrieval"], "embedding_dim": 128}
        _write(base, {"config.json": config | {"vlm_config": Checkpoint(base).declared}})
        _edit(base, "processor_config.json", processor_class="ColQwen2Processor", query_prefix="Query: ")
        _edit(base, "processor_config.json", visual_prompt_prefix=_QWEN_PAGE)
    else:
        _rewrite_tensors(base, added=added)
        architecture = "ColIdefics3" if is_smol else "ColQwen2_5" if "2.5" in name else "ColQwen2"
        _edit(base, "config.json", architectures=[architecture])
    if has_adapter:
        return _adapted(name, base, folder / "adapter", backbone, head, prefix)
    return Retriever(name, base, backbone, head)


def _adapted(name, base, folder, backbone, head, prefix):
    """A repository with a LoRA adapter, the processor's files and Sentence Transformers', and no config.json."""
    is_smol = name == "colsmol"
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("config.json", "generation_config.json", "model*"))
    targets = rf".*(text|language)_model.*({_PROJECTIONS})$|.*custom_text_proj"
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, task_type="FEATURE_EXTRACTION")
    model = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"model": backbone, prefix: head})).eval()
    tensors = {}
    for key, parameter in model.named_parameters():
        if ".lora_" in key:
            parameter.data = 0.15 * torch.randn_like(parameter)
            tensors[f"base_model.model.{key.replace('.default', '').replace('.language_model', '')}"] = parameter.data
    save_file(tensors, folder / "adapter_model.safetensors")
    config.base_model_name_or_path = str(base)
    config.save_pretrained(folder)

    head = model[prefix]
    fill, page = (_SMOL_FILL, _SMOL_PAGE) if is_smol else (_END * 10, _QWEN_PAGE)
    template = (
        f"{{% for m in messages %}}{{% for part in m.content %}}{{% if part.type == 'image' %}}{{{{ {page!r} }}}}"
        f"{{% elif task is defined and task == 'query' %}}Query: {{{{ part.text + {fill!r} }}}}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
    )
    dense = {"in_features": 48, "out_features": 128, "activation_function": "torch.nn.modules.linear.Identity"}
    per_token = {"module_input_name": "token_embeddings", "module_output_name": "token_embeddings"}
    forward = {"method": "forward", "method_output_name": "last_hidden_state"}
    transformer = {
        "modality_config": {"text": forward, "image": forward, "message": forward | {"format": "structured"}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": {"chat_template": {"chat_template": "sentence_transformers"}},
    }
    files = {
        "modules.json": _modules("1_Dense", "2_Normalize", "3_MultiVectorMask"),
        "1_Dense/config.json": dense | per_token | {"bias": True},
        "2_Normalize/config.json": per_token,
        "3_MultiVectorMask/config.json": {"skiplist_words": [], "keep_only_token_ids": None},
        "config_sentence_transformers.json": {"model_type": "MultiVectorEncoder", "prompts": {"query": ""}},
        "sentence_bert_config.json": transformer,
        "additional_chat_templates/sentence_transformers.jinja": template,
    }
    _write(folder, files | {"chat_template.jinja": Checkpoint(base).chat_template})
    (folder / "chat_template.json").unlink(missing_ok=True)  # transformers refuses it beside further templates.
    weight = head.weight if is_smol else head.weight + head.get_delta_weight("default")
    save_file({"linear.weight": weight.detach(), "linear.bias": head.bias.data}, folder / "1_Dense/model.safetensors")
    return Retriever(name, folder, backbone, head)
