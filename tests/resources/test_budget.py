import pytest
import torch

from foveal.kernels.reference import Kernels
from foveal.layers.shard import Share
from foveal.resources import budget
from foveal.resources.weight_sizes import WeightSizes
from foveal.services.llm.execution.loading import load_decoder
from foveal.settings import MIB, Settings


@pytest.mark.parametrize(("device", "total"), [("cpu", 1000 * MIB), ("cuda", 4000 * MIB)])
def test_two_services_on_one_device_fit_it_whichever_starts_first(smolvlm, monkeypatch, device, total):
    kernels, settings = Kernels(torch.device(device), torch.bfloat16), Settings("", share_cores="folder")
    contexts = 2 * budget.CONTEXT_BYTES if device == "cuda" else 0
    weights = {"encoder": 186_900_000, "llm": 326_000_000}

    def start_in_order(*roles):
        free, budgets = total, {}
        for role in roles:
            free -= weights[role]
            monkeypatch.setattr(budget, "device_memory", lambda _, free=free: (free, total))
            budgets[role] = budget.memory_budget(role, smolvlm, kernels, settings)
            free -= budgets[role] * (role == "llm")  # The encoder takes its share only while it works.
        return budgets

    budgets = start_in_order("encoder", "llm")
    assert budgets == start_in_order("llm", "encoder")
    assert 0.8 * total < sum(budgets.values()) + sum(weights.values()) + contexts < 0.9 * total


def test_a_service_with_a_device_to_itself_leaves_no_room_for_the_others_weights(smolvlm, monkeypatch):
    monkeypatch.setattr(budget, "device_memory", lambda _: (100 * MIB, 300 * MIB))
    kernels = Kernels(torch.device("cpu"), torch.float32)
    assert budget.memory_budget("encoder", smolvlm, kernels, Settings("")) == 25 * MIB


def test_replicas_on_one_device_fit_it_together(smolvlm, monkeypatch):
    monkeypatch.setattr(budget, "device_memory", lambda _: (8000 * MIB, 8000 * MIB))
    kernels, counts = Kernels(torch.device("cuda"), torch.bfloat16), {"encoder": 2, "llm": 3}
    budgets = [budget.memory_budget(role, smolvlm, kernels, Settings("", share_device=counts)) for role in counts]
    used = 2 * (budgets[0] + 187_000_000) + 3 * (budgets[1] + 326_000_000) + 5 * budget.CONTEXT_BYTES
    assert used / (8000 * MIB) == pytest.approx(0.9, abs=0.001)


def test_a_service_that_was_given_a_gpu_of_its_own_takes_all_that_may_be_used(smolvlm, monkeypatch):
    monkeypatch.setattr(budget, "device_memory", lambda _: (700 * MIB, 1000 * MIB))
    kernels, settings = Kernels(torch.device("cuda"), torch.bfloat16), Settings("", share_device={"llm": 1})
    assert budget.memory_budget("llm", smolvlm, kernels, settings) == pytest.approx(600 * MIB)


@pytest.mark.parametrize("shards", [3, 9])
def test_the_weights_on_other_gpus_are_those_that_the_first_shard_lacks(smolvlm, shards):
    def held(share):
        decoder = load_decoder(smolvlm, Kernels(torch.device("meta"), torch.bfloat16), Settings(""), share)
        return sum(linear.matrix.weight.numel() for layer in decoder.layers for linear in layer.linears)

    elsewhere = WeightSizes(smolvlm).parameters_elsewhere(shards)
    assert elsewhere == pytest.approx(held(Share()) - held(Share(0, shards)), rel=1e-3)
