import math
from dataclasses import replace

import pytest
import torch

from benchmarks.quality import Agreement, Loss, agreement, answer_in_float32, foveal_loss, prompts_of, verdicts
from benchmarks.weight_sizes import Stored, WeightSizes
from foveal.kernels import cpu
from support.checkpoints import SMOLVLM
from support.needs import need


def test_int8_stays_near_float32_on_real_weights():
    """A part of what `make bench` measures. Top-1 needs more tokens than KL does."""
    need(cpu.libraries(), "g++ at the time of installing")
    reference = answer_in_float32(SMOLVLM, prompts_of(["astronaut", "chelsea", "coffee"], ["What is a rainbow?"]))
    assert [ids.count(-1) for ids in reference.token_ids] == [64] * 9 + [0]
    assert reference.embeddings["chelsea"].shape == (64, 576)
    int8 = foveal_loss(SMOLVLM, reference, quantization="int8")
    print(int8)
    assert int8.images.tokens > 300
    assert int8.texts.tokens == len(reference.logits[-1])
    assert 0 < int8.images.divergence < 0.005
    assert int8.sizes.decoder.weights == 576 * (30 * (2 * 576 + 2 * 192 + 3 * 1536) + 2 * 49280)
    assert 8 < int8.sizes.matrices.bits < 9
    assert 8 < int8.sizes.tower.bits < 9


def test_agreement_weighs_every_token_alike():
    exact, flipped = torch.tensor([[0.75, 0.25]]).log(), torch.tensor([[0.25, 0.75]]).log()
    found = agreement([(exact.repeat(3, 1), exact.repeat(3, 1) + 5), (exact, flipped)])
    assert (found.tokens, found.top_1) == (4, 0.75)
    assert found.divergence == pytest.approx(0.5 * math.log(3) / 4, abs=1e-6)


@pytest.mark.parametrize(
    ("top_1", "divergence", "table_bytes", "met"),
    [(0.9, 0.03, 6, True), (0.89, 0.01, 5, False), (0.95, 0.04, 5, False), (0.95, 0.01, 7, False)],
)
def test_int4_must_lose_no_more_than_q4_k_m_at_no_more_bits(top_1, divergence, table_bytes, met):
    sizes = WeightSizes(Stored(50, 80), Stored(6, 8), Stored(16, 8))
    peer = Loss(*[Agreement(100, 0.9, 0.03)] * 3, sizes)
    ours = Loss(*[Agreement(100, top_1, divergence)] * 3, replace(sizes, table=Stored(table_bytes, 8)))
    assert verdicts({"int4": ours, "llama-q4": peer})[0].met is met
    assert verdicts({"int4": ours})[0].met is None
