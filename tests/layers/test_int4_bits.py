from foveal.layers.int4_bits import int4_bits

NAMES = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.experts.down_proj"]


def layer_bits(**config):
    return [int4_bits(config)(f"model.layers.0.{name}") for name in NAMES]


def test_sensitive_matrices_and_narrow_decoders_get_more_bits():
    assert layer_bits(hidden_size=2048, num_attention_heads=32) == [4, 4, 5, 4, 5]
    assert layer_bits(hidden_size=2048, num_attention_heads=32, num_key_value_heads=8) == [4, 5, 6, 4, 5]
    assert layer_bits(hidden_size=960, num_attention_heads=15, num_key_value_heads=5) == [5, 6, 7, 5, 6]


def test_the_head_and_the_embeddings_get_the_same_bits_at_any_width():
    for width in (576, 4096):
        bits = int4_bits({"hidden_size": width})
        assert (bits("model.lm_head"), bits("model.embed_tokens.weight")) == (5, 4)
