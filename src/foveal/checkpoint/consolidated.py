"""Translates Mistral's checkpoint layout (params.json, consolidated*.safetensors) into transformers' names."""

import re
from itertools import cycle, islice
from typing import Any

from foveal.errors import StartupError

_UNSUPPORTED = ("moe", "kv_lora_rank", "ragged_attention")
_STREAMING = ("causal", "sliding_window", "global_log_mel_max")  # In the audio encoder of Voxtral Realtime.
_CONTEXT = 131072  # Pixtral's context length, which its params.json does not state.
_QUERY_OR_KEY = re.compile(r"\.w[qk]\.(weight|weight_packed|qweight)$")

# Substitutions that turn Mistral's name for a tensor into transformers' name. They apply in order.
_RENAMINGS = {
    r"^mm_whisper_embeddings\.": "",
    r"^whisper_encoder\.(transformer\.)?": "audio_tower.",
    r"^audio_tower\.conv_layers\.0\.": "audio_tower.conv1.",
    r"^audio_tower\.conv_layers\.1\.": "audio_tower.conv2.",
    r"^audio_tower\.norm\.": "audio_tower.layer_norm.",
    r"^(audio_tower\..*)\.attention_norm\.": r"\1.self_attn_layer_norm.",
    r"^(audio_tower\..*)\.ffn_norm\.": r"\1.final_layer_norm.",
    r"^(audio_tower\..*)\.attention\.wo\.": r"\1.self_attn.out_proj.",
    r"^(audio_tower\..*)\.attention\.": r"\1.self_attn.",
    r"^(audio_tower\..*)\.feed_forward\.w": r"\1.fc",
    r"^audio_language_projection\.0\.": "multi_modal_projector.linear_1.",
    r"^audio_language_projection\.2\.": "multi_modal_projector.linear_2.",
    r"^(layers\.\d+)\.attention_norm\.": r"\1.input_layernorm.",
    r"^(layers\.\d+)\.ffn_norm\.": r"\1.post_attention_layernorm.",
    r"^(layers\.\d+)\.attention\.": r"\1.self_attn.",
    r"^(layers\.\d+)\.feed_forward\.": r"\1.mlp.",
    r"\.w([qkvo])\.": r".\1_proj.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"^(layers|norm)\.": r"language_model.model.\1.",
    r"^tok_embeddings\.": "language_model.model.embed_tokens.",
    r"^output\.": "language_model.lm_head.",
    r"^vision_encoder\.": "vision_tower.",
    r"^pre_mm_projector_norm\.": "multi_modal_projector.norm.",
    r"^patch_merger\.": "multi_modal_projector.patch_merger.",
    r"^vision_language_adapter\.w_in\.": "multi_modal_projector.linear_1.",
    r"^vision_language_adapter\.w_out\.": "multi_modal_projector.linear_2.",
}


def config_of(params: dict[str, Any]) -> dict[str, Any]:
    """Translate the contents of params.json into the equivalent config.json."""
    if unsupported := [name for name in _UNSUPPORTED if params.get(name)]:
        raise StartupError(f"The model's params.json has {unsupported[0]!r}, which is not supported.")
    quantization = _quantization_config(params)
    quantized = {"quantization_config": quantization} if quantization else {}
    try:
        text = _text_config(params)
        vision = params.get("vision_encoder")
        if multimodal := params.get("multimodal"):
            voxtral = {"model_type": "voxtral", "text_config": text, "projector_hidden_act": "gelu"}
            return quantized | voxtral | {"audio_config": _audio_config(multimodal)}
        if not vision:
            return text | quantized
        if (projector := vision.get("mm_projector_id")) and projector != "patch_merge":
            raise StartupError(f"The model's params.json has mm_projector_id {projector!r}, which is not supported.")
        merges = bool(projector)
        return quantized | {
            "model_type": "mistral3" if merges else "llava",
            "text_config": text,
            "vision_config": _vision_config(vision),
            "spatial_merge_size": vision["spatial_merge_size"] if merges else 1,
            "vision_feature_layer": -1,
            "projector_hidden_act": "gelu",
            "multimodal_projector_bias": vision.get("adapter_bias", True),
        }
    except KeyError as error:
        raise StartupError(f"The model's params.json lacks {error}.") from None


def _quantization_config(params: dict[str, Any]) -> Any:
    """Mistral describes its own FP8 in `quantization`, and other tools' formats as transformers does."""
    own = params.get("quantization")
    if not isinstance(own, dict) or "qformat_weight" not in own:
        return own or params.get("quantization_config")
    method = "fp8" if own["qformat_weight"] == "fp8_e4m3" else str(own["qformat_weight"])
    block = [own.get("block_size_out"), own.get("block_size_in")]
    return {"quant_method": method, "weight_block_size": block if all(block) else None}


def _text_config(params: dict[str, Any]) -> dict[str, Any]:
    given = params.get("sliding_window")  # One size for all layers, or a list that repeats over the layers.
    windows = list(islice(cycle(given if given and isinstance(given, list) else [given]), params["n_layers"]))
    if len(sizes := {int(window) for window in windows if window}) > 1:
        raise StartupError("The model's params.json has sliding windows of several sizes, which is not supported.")
    scales_queries = bool(params.get("llama_4_scaling"))
    if scales_queries and sizes and not all(windows):
        raise StartupError(
            "The model's params.json has llama_4_scaling and a window in only some layers, which is not supported."
        )
    return {
        "model_type": "ministral3" if scales_queries else "mistral",
        "vocab_size": params["vocab_size"],
        "eos_token_id": 2,  # The same in all of Mistral's tokenizers.
        "hidden_size": params["dim"],
        "intermediate_size": params["hidden_dim"],
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params["n_kv_heads"],
        "head_dim": params.get("head_dim") or params["dim"] // params["n_heads"],
        "hidden_act": "silu",
        "rms_norm_eps": params["norm_eps"],
        "rope_parameters": _rope_parameters(params),
        "max_position_embeddings": params.get("max_position_embeddings") or params.get("max_seq_len") or _CONTEXT,
        "sliding_window": min(sizes, default=None),
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
    }


def _rope_parameters(params: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": params.get("rope_theta") or 1e6}
    original = "original_max_position_embeddings"
    if yarn := params.get("yarn"):
        rope |= {"rope_type": "yarn", "factor": yarn["factor"], original: yarn[original]}
        rope |= {"beta_fast": yarn["beta"], "beta_slow": yarn["alpha"]}
        if not yarn["apply_scale"]:
            rope["attention_factor"] = 1.0
    if scaling := params.get("llama_4_scaling"):
        if rope.setdefault(original, scaling[original]) != scaling[original]:
            raise StartupError(f"The model's params.json has two values of {original}, which is not supported.")
        rope["llama_4_scaling_beta"] = scaling["beta"]
    return rope


def _vision_config(vision: dict[str, Any]) -> dict[str, Any]:
    same = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    return {name: vision[name] for name in same} | {
        "model_type": "pixtral",
        "num_channels": vision.get("num_channels", 3),
        "image_size": vision.get("max_image_size") or vision["image_size"],
        "head_dim": vision["hidden_size"] // vision["num_attention_heads"],
        "hidden_act": "silu",
        "rope_parameters": {"rope_theta": vision.get("rope_theta", 1e4)},
    }


def _audio_config(multimodal: dict[str, Any]) -> dict[str, Any]:
    if other := [name for name, value in multimodal.items() if value and name != "whisper_model_args"]:
        raise StartupError(f"The model's params.json has {other[0]!r}, which is not supported.")
    whisper = multimodal["whisper_model_args"]
    encoder = whisper["encoder_args"]
    spectra = encoder["audio_encoding_args"]
    streaming = [name for name in _STREAMING if (encoder | spectra).get(name)]
    if streaming or encoder.get("pos_embed", "sinusoidal") != "sinusoidal":
        raise StartupError(f"The model's audio encoder has {[*streaming, 'pos_embed'][0]!r}, which is not supported.")
    return {
        "hidden_size": encoder["dim"],
        "intermediate_size": encoder["dim"] * whisper["downsample_args"]["downsample_factor"],  # The projector's input.
        "num_hidden_layers": encoder["n_layers"],
        "num_attention_heads": encoder["n_heads"],
        "activation_function": "gelu",
        "max_source_positions": encoder.get("max_source_positions") or 1500,
        "num_mel_bins": spectra["num_mel_bins"],
        "feature_extractor": {
            "sampling_rate": spectra["sampling_rate"],
            "hop_length": spectra["hop_length"],
            "n_fft": spectra["window_size"],
        },
    }


def tensor_name(name: str, config: dict[str, Any]) -> str:
    """transformers' name for the tensor that Mistral calls `name`."""
    for pattern, renamed in _RENAMINGS.items():
        name = re.sub(pattern, renamed, name)
    return name if "text_config" in config else name.removeprefix("language_model.")


def interleaved_head(name: str, config: dict[str, Any]) -> int:
    """The head size of a query or key weight whose rows are in interleaved RoPE order, or 0 for any other tensor.

    Mistral's RoPE rotates adjacent pairs of a head's rows, where transformers' pairs row i with row i + head_dim / 2.
    """
    if not _QUERY_OR_KEY.search(name) or ".whisper_encoder." in name:
        return 0
    return config.get("vision_config" if name.startswith("vision_encoder.") else "text_config", config)["head_dim"]
