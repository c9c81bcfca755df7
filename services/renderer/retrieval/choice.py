"""Choosing a retriever's prompt: from --chat-template, from the checkpoint's files, or else the published one."""

import re
from dataclasses import replace

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import Kind, Pooling
from foveal.errors import StartupError
from foveal.services.renderer.chat.jinja import reads_variable
from foveal.services.renderer.retrieval import recipe as published
from foveal.services.renderer.retrieval.recipe import JOINED, Recipe

_DOCUMENT_NAMES = ("document", "passage", "corpus")  # Sentence Transformers' names for a document's prompt.
_INSTRUCT_FORM = re.compile(r"(Instruct: ).*(\nQuery: ?)", re.DOTALL)
_QUERY_ROLE = re.compile("""["']query["']""")


def choose_recipe(
    checkpoint: Checkpoint, pooling: Pooling, chat_template: str, from_flag: bool, has_processor: bool
) -> Recipe | None:
    """The model's prompt, or None if none is known, as for most chat models under --runner pooling.

    `chat_template` is the template for chats, and `from_flag` says that --chat-template gave it.
    """
    module = checkpoint.json("sentence_bert_config.json")
    if module.get("query_expansion"):
        raise StartupError("The model's sentence_bert_config.json sets query_expansion, which is not supported.")
    takes_messages = "message" in (module.get("modality_config") or {})
    known = _published(checkpoint, pooling, chat_template)
    if from_flag and _is_only_for_chats(pooling, chat_template):
        chat_template, from_flag = checkpoint.chat_template or "", False
    template = chat_template if from_flag else _own_template(checkpoint, pooling, chat_template, takes_messages)
    instructions = _instructions(pooling)
    if not (known or template or instructions):
        return None

    recipe = known or Recipe()
    if known is published.QWEN3_EMBEDDING and (template or pooling.prompts):
        recipe = replace(recipe, instructions={})
    if template:
        # Sentence Transformers opens the assistant's turn only if its config says so.
        opens = (from_flag or not takes_messages) and (pooling.kind is Kind.SCORE or bool(known))
        recipe = replace(
            recipe,
            template=template,
            variables={},
            add_generation_prompt=pooling.template_arguments.get("add_generation_prompt", opens),
            # In transformers, a processor adds them to a template's text, and a tokenizer alone does not. vLLM does.
            add_special_tokens=has_processor or from_flag,
            instructions={} if pooling.kind is Kind.SCORE else recipe.instructions,  # Its template has a default.
            around_instruction=("", ""),
        )
    if recipe.template == JOINED and (form := _INSTRUCT_FORM.fullmatch(instructions.get("query", ""))):
        recipe = replace(recipe, around_instruction=(form[1], form[2]))
    return replace(recipe, instructions=recipe.instructions | instructions)


def is_late_interaction(pooling: Pooling) -> bool:
    """Whether the model was trained to give a vector for each token. Any other only shows its hidden states."""
    return pooling.kind is Kind.TOKENS and bool(pooling.projections)


def _is_only_for_chats(pooling: Pooling, template: str) -> bool:
    """Whether a template cannot tell a query from a document, and is there because the model also generates."""
    needs_query = pooling.kind is Kind.SCORE or is_late_interaction(pooling)
    is_for_chats = reads_variable(template, "add_generation_prompt") and not _QUERY_ROLE.search(template)
    return pooling.generates and needs_query and is_for_chats


def _own_template(checkpoint: Checkpoint, pooling: Pooling, chat_template: str, takes_messages: bool) -> str | None:
    """The checkpoint's template for retrieval. Most retrievers also have their base model's, which is not that."""
    name = "reranker" if pooling.kind is Kind.SCORE else "sentence_transformers"
    path = checkpoint.folder / "additional_chat_templates" / f"{name}.jinja"
    if pooling.template or path.exists():
        return pooling.template or path.read_text("utf-8")
    if pooling.kind is Kind.SCORE or is_late_interaction(pooling):
        return chat_template if _QUERY_ROLE.search(chat_template) else None
    return chat_template if takes_messages else None


def _published(checkpoint: Checkpoint, pooling: Pooling, chat_template: str) -> Recipe | None:
    """The prompt of the published retrievers that have this architecture and this kind of output."""
    model_type = checkpoint.json("config.json").get("model_type", "").removesuffix("_moe")
    if pooling.kind is Kind.SCORE:
        return {"qwen3": published.QWEN3_RERANKER, "qwen3_vl": published.QWEN3_VL_RERANKER}.get(model_type)
    if not is_late_interaction(pooling):
        if model_type == "qwen3_vl" and chat_template:
            return replace(published.QWEN3_VL_EMBEDDING, template=chat_template)
        return published.QWEN3_EMBEDDING if model_type == "qwen3" else None
    if model_type in ("idefics3", "smolvlm"):
        return published.COLSMOL
    if model_type not in ("colqwen2", "qwen2_vl", "qwen2_5_vl"):
        return None
    processor = checkpoint.json("preprocessor_config.json") | checkpoint.json("processor_config.json")
    prefixes = processor.get("query_prefix"), processor.get("visual_prompt_prefix")
    if model_type == "colqwen2":  # transformers' own processor, unlike the authors', ends a query with a newline.
        return published.colqwen2(checkpoint.tokenizer.pad_token or "<|endoftext|>", "\n", *prefixes)
    return published.colqwen2("<|endoftext|>", "", *prefixes)


def _instructions(pooling: Pooling) -> dict[str, str]:
    """Sentence Transformers' prompts that have any text, keyed as in `Recipe.instructions`."""
    prompts = pooling.prompts
    found = {
        "": prompts.get(pooling.default_prompt or ""),
        "query": prompts.get("query"),
        "document": next(filter(None, map(prompts.get, _DOCUMENT_NAMES)), None),
    }
    return {task: text for task, text in found.items() if text}
