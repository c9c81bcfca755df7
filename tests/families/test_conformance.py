"""Every feature of the engine on every kind of model, against transformers in float32."""

from dataclasses import replace

import pytest
import torch

from foveal import LLM, SamplingParams
from foveal.kernels.layout import BLOCK_SIZE
from foveal.kernels.reference import Kernels, Matrix
from foveal.layers.shard import Share
from foveal.records import Emitted
from foveal.resources.weight_sizes import WeightSizes
from foveal.services.llm.cache.hybrid_manager import HybridCacheManager
from foveal.services.llm.cache.manager import KVCacheManager, PrefixHit
from foveal.services.llm.execution.loading import load_decoder
from foveal.services.llm.scheduling import scheduler
from foveal.settings import Settings
from support.conformance import BUILDERS, TOKENS, Case, Server, for_openai, right_in_part, sampled


@pytest.fixture(scope="module", params=BUILDERS)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def queued(monkeypatch):
    """The GPU's path: static buffers that are padded as for CUDA graphs, and steps that are planned ahead."""
    monkeypatch.setattr(Kernels, "queued", True)
    monkeypatch.setattr("foveal.services.llm.execution.executor.warm_up", lambda *_: None)


def test_a_prompt_that_continues_an_earlier_one_prefills_only_its_new_text(case):
    server = Server(case)
    image, question, turn = (case.requests[name] for name in ("image", "another question", "next turn"))
    assert server.generate([image]) == [case.expected["image"]]
    assert server.generate([question]) == [case.expected["another question"]]
    assert all(server.cached[0] >= span.embedded[-1].end for span in image.prompt.spans)
    assert server.generate([turn]) == [case.expected["next turn"]]
    assert server.cached[0] > image.prompt.token_ids.index(case.stop) - BLOCK_SIZE
    assert server.generate([sampled(image, n=3)]) == [case.expected["image"]] * 3
    assert min(server.cached) >= len(image.prompt.token_ids) - BLOCK_SIZE
    assert server.fetches == len(image.media)


def test_a_batch_in_chunks_survives_steps_that_fail_after_writing_to_the_cache(case):
    server = Server(case, max_num_batched_tokens=29)
    failures = server.fail_every_third_step()
    assert server.generate(case.requests.values()) == case.answers
    assert len(failures) > 2


def test_drafts_that_are_right_in_part_change_no_answer(case, monkeypatch):
    server = Server(case, speculative="ngram")
    monkeypatch.setattr(scheduler, "choose_drafts", right_in_part(server))
    assert server.generate(case.requests.values(), every=3) == case.answers
    counters = server.engine.counters()
    assert 5 < counters["tokens_accepted"] < counters["tokens_drafted"] - 5


def test_preemption_changes_no_answer_on_the_path_of_cuda_graphs(case, queued):
    server = Server(case, max_num_batched_tokens=64)
    cache = server.engine.scheduler.cache
    sequences = map(server.engine.prepare, case.requests.values())
    cache.pool.__init__(max(cache.blocks_needed(sequence, extra_tokens=TOKENS) for sequence in sequences))
    requests = [sampled(request, n=2) for request in case.requests.values()]
    assert server.generate(requests, every=2) == [answer for answer in case.answers for _ in range(2)]
    assert server.engine.counters()["preemptions"]


def test_an_answer_resumes_on_a_new_engine_with_the_reference_kernels(case):
    tokens, logprobs = case.expected["image"]
    request = replace(case.requests["image"], resume=(Emitted(0, tuple(tokens[:5])),))
    rest = tokens[5:], pytest.approx(logprobs.expected[5:], abs=2e-4)
    assert Server(case, kernels="reference").generate([request]) == [rest]


def test_an_adapter_equals_peft_beside_the_base_model_after_a_gpus_warm_up(case, tmp_path, monkeypatch):
    expected = case.save_adapter(tmp_path)
    assert expected[0] != case.expected["image"][0]
    monkeypatch.setattr(Kernels, "queued", True)
    server = Server(case, lora_modules={"mine": str(tmp_path)}, max_num_batched_tokens=96)
    request = case.requests["image"]
    assert server.generate([request, replace(request, adapter="mine")], every=6) == [case.expected["image"], expected]


def test_the_weights_on_other_gpus_are_those_that_the_first_shard_lacks(case, monkeypatch):
    def held(share):
        sizes = []

        def pack(_, weight, *rest):
            sizes.append(weight.numel())
            return Matrix(weight, None, *weight.shape[::-1])

        monkeypatch.setattr(Kernels, "pack", pack)
        monkeypatch.setattr(Kernels, "pack_stack", lambda _, matrices, count: sizes.extend(map(torch.numel, matrices)))
        load_decoder(case.checkpoint, Kernels(torch.device("cpu"), torch.float32), Settings(""), share)
        return sum(sizes)

    elsewhere = WeightSizes(case.checkpoint).parameters_elsewhere(2)
    assert elsewhere == held(Share()) - held(Share(0, 2))


def test_offline_chats_equal_transformers_in_a_batch_and_then_from_the_item_cache(case, monkeypatch):
    chats = list(map(for_openai, case.chats.values()))
    sampling = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, stop_token_ids=[case.stop])
    with LLM(case.checkpoint.folder, dtype="float32", kv_cache_mb=2, state_cache_mb=4, max_model_len=512) as llm:
        encoder = llm._runtime.services().encoder
        fresh = llm.chat(chats, sampling, use_tqdm=False)
        before = encoder.counters()
        for manager in (KVCacheManager, HybridCacheManager):
            monkeypatch.setattr(manager, "match", lambda _, sequence: PrefixHit(sequence.computed))
        cached = llm.chat(chats, sampling, use_tqdm=False)
        items = sum(len(request.media) for request in case.requests.values())
        assert encoder.counters()["items_cached"] - before["items_cached"] == items
    for results in (fresh, cached):
        assert [list(result.outputs[0].token_ids) for result in results] == [tokens for tokens, _ in case.answers]


def test_bfloat16_stays_close_to_float32(case):
    sampling = SamplingParams(temperature=0, max_tokens=2, logprobs=20)
    with LLM(case.checkpoint.folder, dtype="bfloat16", kv_cache_mb=2, state_cache_mb=4, max_model_len=512) as llm:
        results = llm.chat(list(map(for_openai, case.chats.values())), sampling, use_tqdm=False)

    def is_close(result, expected):
        errors = [entry.logprob - expected[token] for token, entry in result.outputs[0].logprobs[0].items()]
        return torch.stack(errors).abs().mean() < 0.2 * expected.std()

    @torch.inference_mode()
    def reference_in_bfloat16(chat):
        inputs = case.inputs(chat).to(torch.bfloat16)
        return case.load_reference().bfloat16()(**inputs).logits[0, -1].float().log_softmax(-1)

    for chat, result, expected in zip(case.chats.values(), results, case.first_logprobs, strict=True):
        # Where two experts nearly tie, rounding picks the other one in transformers too.
        assert is_close(result, expected) or is_close(result, reference_in_bfloat16(chat))
