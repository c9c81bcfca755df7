"""Retrievers' checkpoints: how they pool, what is loaded and downloaded, and what is refused."""

import json
import logging
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import PoolingFlags
from foveal.cli import parse_arguments
from foveal.errors import InvalidRequest, StartupError
from foveal.families import Family
from foveal.formats.arrays import to_tensor
from foveal.records import GenerateRequest, Part, PoolingParams, RenderRequest, Retrieval
from foveal.services.gateway.model_kinds import check_task
from support.batches import Batches, weights_of
from support.commands import foveal  # noqa: F401
from support.decoders import tiny_qwen3
from support.hub import serving
from support.images import media, noise
from support.retrievers import NAMES, tiny_retriever

PAGE = noise(150, 90)
BY_TOKENS = """--hf_overrides '{"architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": true}'"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny_retriever(name, tmp_path_factory.mktemp(name)) for name in NAMES}


@pytest.fixture
def copy(models, tmp_path):
    """Copies a model's folder. A file's value is None to remove it, a dict to add keys to it, or its new JSON."""

    def make(name, files=None):
        folder = shutil.copytree(models[name].folder, tmp_path / str(len(list(tmp_path.iterdir()))))
        for file, change in (files or {}).items():
            if change is None:
                (folder / file).unlink()
            else:
                content = Checkpoint(folder).json(file) | change if isinstance(change, dict) else change
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_text(json.dumps(content))
        return folder

    return make


def found(folder, flags=""):
    settings = parse_arguments(["serve", str(folder), *shlex.split(flags)])[1]
    return Checkpoint.find(settings.model, model_impl=settings.model_impl, pooling_flags=PoolingFlags.of(settings))


def loaded(checkpoint):
    family = Family.of(checkpoint)
    family.check()
    return family.decoder(weights_of(checkpoint))


def modules(*folders):
    return [{"path": path, "type": f"st.{path.partition('_')[2] or 'Transformer'}"} for path in ("", *folders)]


def with_changed_tensors(path, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def pooled(checkpoint, retrieval, image=None, **settings):
    """The result of a renderer, a tower and an engine."""
    services = Batches(checkpoint, **settings)
    items = (media(image),) if image else ()
    prompt = services.renderer.render(RenderRequest(retrieval=retrieval, media=items)).prompt
    engine = services.engine
    engine.scheduler.add(engine.prepare(GenerateRequest(prompt, items, pooling=PoolingParams())))
    rows = []
    while (step := engine.step()) is not None or services.pieces:
        rows += [to_tensor(output.pooled) for _, output in step or () if output.pooled]
        if services.pieces:
            engine.deliver(*services.pieces.pop(0))
    return torch.cat(rows).numpy().squeeze()


def token_ids(model, text):
    return Retrieval(token_ids=tuple(model.inputs(text)["input_ids"][0].tolist()))


@pytest.mark.parametrize("name", NAMES)
def test_each_layout_loads_with_no_flag_or_warning_and_matches_transformers(models, name, caplog):
    model = models[name]
    image = PAGE if name.startswith(("col", "qwen3-vl")) else None
    document = (Part(media_index=0),) if image else (Part("Cats sleep a lot."),)
    if "reranker" in name:
        retrieval = Retrieval(query=(Part("cats?"),), document=document)
        expected = model.score("cats?", image or document[0].text)
    else:
        retrieval, expected = Retrieval(document=document), model.embed(image or document[0].text)
    with caplog.at_level(logging.WARNING, "foveal"):
        result = pooled(found(model.folder), retrieval, image, limit_mm_per_prompt={"video": 0})
    np.testing.assert_allclose(result, expected, atol=1e-4)
    assert not caplog.records


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_in_a_chat_models_layout_also_generates_unless_a_flag_asks_for_pooling(models, name):
    is_chat_layout = name.startswith(("qwen3-vl", "qwen3-reranker")) or name == "colqwen2"
    for flags, generates in ("", is_chat_layout), ("--runner pooling", False):
        checkpoint = found(models[name].folder, flags)
        assert hasattr(loaded(checkpoint), "head") == generates
        with nullcontext() if generates else pytest.raises(InvalidRequest, match="generates no text"):
            check_task(checkpoint.pooling, "generate")


def test_an_embedder_that_was_saved_without_its_untied_head_does_not_generate(models, copy):
    config = found(models["qwen3-vl-embedding"].folder).json("config.json") | {"tie_word_embeddings": False}
    assert not found(copy("qwen3-vl-embedding", {"config.json": config})).generates


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"1_Pooling/config.json": None}, "lacks 1_Pooling/config.json"),
        ({"modules.json": modules("1_Pooling", "2_Router")}, "a Router module"),
    ],
)
def test_a_chat_model_whose_modules_cannot_be_served_still_chats(copy, caplog, files, reason):
    folder = copy("qwen3-vl-embedding", files)
    checkpoint = found(folder)
    assert (checkpoint.pooling, checkpoint.fingerprint) == (None, found(folder, "--runner generate").fingerprint)
    (warning,) = caplog.messages
    assert "for chat only" in warning
    assert reason in warning
    with pytest.raises(StartupError, match=reason):
        found(folder, "--runner pooling")


@pytest.mark.parametrize(("labels", "count"), [(None, 2), ({"0": "sad", "1": "calm", "2": "glad"}, 3)])
def test_a_classifier_with_several_labels_still_chats(copy, caplog, labels, count):
    folder = copy("qwen3-reranker-seq-cls", {"config.json": {"id2label": labels, "tie_word_embeddings": True}})
    checkpoint = found(folder)
    assert (checkpoint.pooling, checkpoint.fingerprint) == (None, found(folder, "--runner generate").fingerprint)
    (warning,) = caplog.messages
    assert f"for chat only, and gives no vectors or scores. It is a classifier with {count} labels" in warning
    assert loaded(checkpoint).head


def test_a_chat_model_is_untouched_unless_a_flag_asks(models, tmp_path):
    chat = tiny_qwen3(tmp_path)
    assert (found(tmp_path).pooling, loaded(chat).pooler) == (None, None)
    assert found(tmp_path, "--runner generate").fingerprint == chat.fingerprint
    assert found(tmp_path, "--runner pooling").fingerprint != chat.fingerprint
    assert loaded(found(models["qwen3-reranker"].folder, "--runner generate")).head


@pytest.mark.parametrize(
    ("flags", "pool"),
    [
        ("--runner pooling", lambda states: F.normalize(states[-1], dim=0)),
        ("--task embed --pooler-config.pooling_type MEAN", lambda states: F.normalize(states.mean(0), dim=0)),
        ("""--pooler-config '{"pooling_type": "CLS", "use_activation": false}'""", lambda states: states[0]),
        ("--pooler-config.task token_embed", lambda states: F.normalize(states, dim=1)),
        (
            "--convert embed --hf-overrides.is_matryoshka true --pooler-config.dimensions 8",
            lambda states: F.normalize(states[-1, :8], dim=0),
        ),
    ],
)
def test_the_flags_say_how_a_model_without_modules_pools(models, copy, flags, pool):
    model = models["qwen3-embedding"]
    checkpoint = found(copy(model.name, {"modules.json": None}), flags)
    expected = pool(model.states("Some text."))
    np.testing.assert_allclose(pooled(checkpoint, token_ids(model, "Some text.")), expected, atol=1e-4)


def test_vllms_command_for_a_reranker_scores_by_the_tokens_that_it_names(models, copy):
    model = models["qwen3-reranker"]
    checkpoint = found(copy(model.name, {"modules.json": None}), f"--runner pooling {BY_TOKENS}")
    np.testing.assert_allclose(pooled(checkpoint, token_ids(model, "Well?")), model.pool("Well?")[0], atol=1e-4)


def test_a_score_module_is_found_although_its_folder_is_misnamed(models, copy):
    folder = copy("qwen3-vl-reranker", {"modules.json": modules("1_CausalScoreHead")})
    assert found(folder).pooling == found(models["qwen3-vl-reranker"].folder).pooling


def test_a_dense_module_follows_the_pooling(models, copy):
    model = models["qwen3-embedding"]
    dense = {"out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    folder = copy(model.name, {"modules.json": modules("1_Pooling", "2_Dense"), "2_Dense/config.json": dense})
    weight = 0.1 * torch.randn(5, 48)
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    expected = (weight @ model.states("Text.")[-1]).tanh()
    np.testing.assert_allclose(pooled(found(folder), token_ids(model, "Text.")), expected, atol=1e-4)


def test_an_adapter_without_modules_has_its_projection_merged_too(models, copy):
    model = models["colqwen2-adapter"]
    checkpoint = found(copy(model.name, {"modules.json": None}))
    assert not checkpoint.pooling.projections[0].file
    np.testing.assert_allclose(pooled(checkpoint, token_ids(model, "Text.")), model.pool("Text."), atol=1e-4)


def test_an_adapter_is_merged_before_quantization_and_comes_back_from_the_weight_cache(models, tmp_path):
    model = models["colqwen2-adapter"]
    settings = {"quantization": "int8", "cache_dir": str(tmp_path)}
    first, second = (pooled(found(model.folder), token_ids(model, "Text."), **settings) for _ in range(2))
    assert any(path.is_file() for path in (tmp_path / "weights").rglob("*"))
    np.testing.assert_array_equal(first, second)
    assert (first * model.pool("Text.")).sum(1).min() > 0.99


@pytest.mark.parametrize(("old", "new"), [("vlm.model.language_model.", "vlm.model."), ("vlm.model.", "vlm.")])
def test_colqwen2_loads_under_the_prefixes_of_other_versions_of_transformers(models, copy, old, new):
    model = models["colqwen2-hf"]
    folder = copy(model.name)
    with_changed_tensors(folder / "model.safetensors", lambda all: {k.replace(old, new): v for k, v in all.items()})
    result = pooled(found(folder), Retrieval(document=(Part(media_index=0),)), PAGE)
    np.testing.assert_allclose(result, model.embed(PAGE), atol=1e-4)


def test_the_fingerprint_covers_the_adapter_the_projection_and_the_prompts_but_no_path(models, copy):
    name = "colqwen2-adapter"
    original = found(models[name].folder)
    assert found(copy(name)).fingerprint == Checkpoint(original.folder).fingerprint == original.fingerprint
    folders = [
        copy(name, {"adapter_config.json": {"lora_alpha": 7}}),
        copy(name, {"config_sentence_transformers.json": {"prompts": {"query": "Find: "}}}),
    ]
    for file in "adapter_model.safetensors", "1_Dense/model.safetensors":
        folders.append(copy(name))
        with_changed_tensors(folders[-1] / file, lambda all: {key: 2 * value for key, value in all.items()})
    assert len({original.fingerprint, *(found(folder).fingerprint for folder in folders)}) == 5


@pytest.mark.parametrize(
    ("name", "files", "flags", "message"),
    [
        ("qwen3-embedding", {"1_Pooling/config.json": None}, "", "lacks 1_Pooling/config.json"),
        ("qwen3-embedding", {"1_Pooling/config.json": {"pooling_mode": "max"}}, "", "pooling mode 'max'"),
        ("qwen3-embedding", {"modules.json": modules("1_Pooling", "2_Router")}, "", "a Router module"),
        ("qwen3-embedding", {"modules.json": modules("../1_Pooling")}, "", "outside the model's folder"),
        ("qwen3-embedding", {"modules.json": [1]}, "", "cannot be read"),
        ("qwen3-embedding", {"config.json": {"is_causal": False}}, "", "attends in both directions"),
        ("qwen3-embedding", {}, "--pooler-config.dimensions 49", "can have 1 to 48 dimensions"),
        ("qwen3-embedding", {}, "--runner generate --convert embed", "both for text and for pooling"),
        ("qwen3-embedding", {}, "--convert classify", "lacks lm_head.weight"),
        ("qwen3-reranker", {}, """--hf-overrides.classifier_from_token '["n", "oui"]'""", "token 'oui'"),
        ("qwen3-reranker", {"1_LogitScore/config.json": {"true_token_id": 10**6}}, "", "token 1000000"),
        ("qwen3-vl-embedding", {}, "--model-impl transformers", "own families"),
        ("colqwen2", {}, "--pooler-config.dimensions 8", "always have 128 dimensions"),
        ("colqwen2-hf", {"config.json": {"embedding_dim": 64}}, "", r"shape \[128, 48\], and not \[64, 48\]"),
        ("colqwen2-adapter", {"adapter_config.json": {"use_dora": True}}, "", "it uses use_dora"),
        ("colqwen2-adapter", {"adapter_config.json": {"base_model_name_or_path": "/no/such/base"}}, "", "base model"),
        ("colqwen2-adapter", {"adapter_model.safetensors": None}, "", "adapter_model.safetensors is missing"),
        ("colqwen2-adapter", {"1_Dense/model.safetensors": "cut"}, "", "model.safetensors is damaged"),
        ("colqwen2-adapter", {"3_MultiVectorMask/config.json": {"skiplist_words": ["."]}}, "", "drops some tokens"),
        ("colqwen2-adapter", {}, "--runner generate", "holds only a LoRA adapter"),
    ],
)
def test_what_would_give_wrong_results_is_refused(copy, name, files, flags, message):
    with pytest.raises(StartupError, match=message):
        loaded(found(copy(name, files), flags))


def test_an_adapters_tensor_that_fits_no_layer_is_refused(copy):
    folder = copy("colqwen2-adapter")
    path = folder / "adapter_model.safetensors"
    with_changed_tensors(path, lambda all: {key.replace("layers.1.", "layers.9."): v for key, v in all.items()})
    with pytest.raises(StartupError, match=r"layers\.9\..*fits no layer"):
        loaded(found(folder))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3-embedding", "a vector of 48, from the last token"),
        ("qwen3-vl-reranker", "a score for a query and a document"),
        ("colqwen2-adapter", "a vector of 128 for each token"),
    ],
)
def test_check_says_what_a_model_returns(foveal, models, name, output):  # noqa: F811
    result = foveal("check", models[name].folder, "--device", "cpu", "--limit-mm-per-prompt", "video=0")
    assert result.failure is None
    assert f"Output   {output}\n" in result.out
    assert "Warning" not in result.out


FROM_HUB = """
import sys
from foveal.checkpoint import Checkpoint, import_transformers_without_torch
import_transformers_without_torch()
Checkpoint.find("maker/unfetched", fetch_weights=False)
print(*(Checkpoint.find(f"maker/{name}").fingerprint for name in ("adapter", "embedder")))
assert "torch" not in sys.modules
"""


def test_the_hub_gives_the_subfolders_and_the_base_model_and_then_the_cache_does(models, tmp_path):
    def files(folder):
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    adapter, embedder = models["colqwen2-adapter"].folder, models["qwen3-embedding"].folder
    config = Checkpoint(adapter).json("adapter_config.json")
    unwanted = {"onnx/config.json": {}, "checkpoint-5/model.safetensors": b"x"}
    repositories = {"embedder": files(embedder) | unwanted}
    for name in "adapter", "unfetched":
        repositories[f"{name}-base"] = files(adapter.parent / "base")
        own = {"adapter_config.json": config | {"base_model_name_or_path": f"maker/{name}-base"}}
        repositories[name] = files(adapter) | own
    with serving({name: {"main": each} for name, each in repositories.items()}, tmp_path) as (env, downloads):
        for variables in {}, {"HF_HUB_OFFLINE": "1"}:
            command = [sys.executable, "-c", FROM_HUB]
            done = subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=120)
            assert done.stdout.split() == [found(adapter).fingerprint, found(embedder).fingerprint], done.stderr
            assert done.returncode == 0
    assert not unwanted.keys() & {path for _, path in downloads}
    weights = {path for name, path in downloads if name.startswith("unfetched") and path.endswith(".safetensors")}
    assert weights == {"1_Dense/model.safetensors"}
