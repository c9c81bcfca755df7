"""Each way to pool, on each path of the engine, against the hidden states of transformers."""

import math
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from foveal.errors import ContextTooLong, FovealError, InvalidRequest
from foveal.records import FinishReason, Grammar, Sampling
from foveal.services.llm import sizing
from foveal.settings import Settings
from support.conformance import BUILDERS
from support.decoders import request, tiny_qwen3
from support.engines import running
from support.pooling import Pooled, as_on_a_gpu, assert_close, pooled_as, pooling_request, rows_of, salted

_TOKENS = random.Random(0).choices(range(10, 250), k=200)
PROMPTS = [_TOKENS[:1], _TOKENS[100:116], _TOKENS[:70], _TOKENS[120:137], _TOKENS[:50] + _TOKENS[150:200]]
REQUESTS = [pooling_request(prompt) for prompt in PROMPTS]
POOL = {
    "LAST": lambda states: states[-1:],
    "CLS": lambda states: states[:1],
    "MEAN": lambda states: states.mean(0, keepdim=True),
    "ALL": lambda states: states,
}
PATHS = pytest.mark.parametrize("queued", [False, True], ids=["CPU's path", "GPU's path"])


class Model:
    def __init__(self, checkpoint, kind=transformers.AutoModelForCausalLM):
        self.checkpoint = checkpoint
        self._reference = kind.from_pretrained(checkpoint.folder, dtype=torch.float32).base_model
        self._states = [self.states_of(prompt) for prompt in PROMPTS]

    @torch.inference_mode()
    def states_of(self, prompt):
        return self._reference(input_ids=torch.tensor([prompt])).last_hidden_state[0]

    def expected(self, pooling_type):
        return [F.normalize(POOL[pooling_type](states), dim=1) for states in self._states]

    def serve(self, pooling_type, **settings):
        return Pooled(pooled_as(self.checkpoint, pooling_type), **{"max_num_batched_tokens": 24} | settings)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tiny_qwen3(tmp_path_factory.mktemp("qwen3")))


@PATHS
@pytest.mark.parametrize("pooling_type", POOL)
def test_vectors_are_the_same_alone_in_a_batch_and_after_preemption(model, pooling_type, queued):
    expected = model.expected(pooling_type)
    with as_on_a_gpu(queued):
        server = model.serve(pooling_type)
        assert_close([server.run([each])[0] for each in salted(REQUESTS, "alone")], expected)
        assert_close(server.run(REQUESTS), expected)
        assert_close(server.run_preempted(salted(REQUESTS, "preempted")), expected)
    counters = server.engine.counters()
    assert (counters["prompt_tokens"], counters["generated_tokens"]) == (3 * sum(map(len, PROMPTS)), 0)


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4_e2b"])
def unusual(request, tmp_path_factory):
    """The first has recurrent state. The second's last layers run only for the rows that the head needs."""
    checkpoint = BUILDERS[request.param](folder=tmp_path_factory.mktemp(request.param))
    return Model(checkpoint, transformers.AutoModelForImageTextToText)


@pytest.mark.parametrize(("pooling_type", "queued"), [("LAST", False), ("MEAN", True)])
def test_recurrent_layers_and_skipped_rows_pool_too(unusual, pooling_type, queued):
    every_token = [pooling_request(prompt, every_token=True) for prompt in PROMPTS]
    expected = [*unusual.expected(pooling_type), *unusual.expected("ALL")]
    with as_on_a_gpu(queued):
        server = unusual.serve(pooling_type, state_cache_mb=4)
        assert server.engine.decoder.skips_rows or server.engine.cache_layout.states
        assert_close(server.run_preempted([*REQUESTS, *every_token]), expected)
        assert_close(server.run([*REQUESTS, *every_token]), expected)
    assert any(server.cached[:5]) == (pooling_type == "LAST")
    assert not any(server.cached[5:])


@pytest.mark.parametrize(("pooling_type", "cached"), [("LAST", 64), ("CLS", 0), ("MEAN", 0), ("ALL", 0)])
def test_only_the_last_token_is_pooled_from_a_cached_prefix(model, pooling_type, cached):
    server = model.serve(pooling_type)
    server.run([REQUESTS[2]])
    again = server.run([REQUESTS[2], pooling_request(PROMPTS[2], every_token=True)])
    assert_close(again, [model.expected(pooling_type)[2], model.expected("ALL")[2]])
    assert server.cached == [cached, 0]


@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN", "ALL"])
def test_each_request_in_a_step_has_its_own_dimensions_and_activation(model, pooling_type):
    whole = POOL[pooling_type](model.states_of(PROMPTS[3]))
    options = [{"dimensions": 8}, {}, {"use_activation": False}, {"dimensions": 8, "use_activation": False}]
    server = model.serve(pooling_type, max_num_batched_tokens=128)
    results = server.run(salted([pooling_request(PROMPTS[3], **each) for each in options], ""))
    assert_close(results, [F.normalize(whole[:, :8], dim=1), F.normalize(whole, dim=1), whole, whole[:, :8]])
    assert server.engine.steps == 1


def test_one_requests_many_short_texts_share_a_step(model):
    server = model.serve("LAST", max_num_batched_tokens=512, max_num_seqs=64)
    results = server.run([replace(pooling_request([token, 5]), group=b"one") for token in range(60)])
    assert_close(results[-1:], [F.normalize(model.states_of([59, 5])[-1:], dim=1)])
    assert server.engine.steps == 1


@PATHS
@pytest.mark.parametrize("pooling_type", POOL)
def test_a_step_that_fails_after_pooling_runs_again_and_counts_no_token_twice(model, pooling_type, queued):
    with as_on_a_gpu(queued):
        server, failures = model.serve(pooling_type), []
        start = server.engine.pooling_head.start

        def unreliable(hidden, batch):
            pending = start(hidden, batch)
            if len(batch) > 1 or batch.chunks[0].sequence.prompt_length == 17:
                failures.append(batch)
                raise MemoryError
            return pending

        server.engine.pooling_head.start = unreliable
        results, expected = server.run(REQUESTS), model.expected(pooling_type)
    assert any(chunk.start for batch in failures for chunk in batch)
    assert type(results.pop(3)) is FovealError
    assert_close(results, expected[:3] + expected[4:])


@PATHS
@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN", "ALL"])
def test_a_prompt_whose_vectors_are_not_finite_fails_alone(model, pooling_type, queued):
    with as_on_a_gpu(queued):
        server = model.serve(pooling_type)
        server.engine.decoder.table[3] = math.nan
        failed, *others = server.run([pooling_request([*PROMPTS[2][:19], 3]), *REQUESTS])
    assert type(failed) is FovealError
    assert_close(others, model.expected(pooling_type))


@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN", "ALL"])
def test_a_cancelled_prompt_takes_only_its_own_rows_out_of_a_queued_step(model, pooling_type):
    cancelled = []

    def cancel():
        if not cancelled and server.engine._ahead and len(batch := server.engine._ahead[0]) > 1:
            cancelled.append(batch.chunks[0].sequence)
            server.scheduler.remove(cancelled[0])

    with as_on_a_gpu():
        server = model.serve(pooling_type)
        results, expected = server.run(REQUESTS, cancel), model.expected(pooling_type)
    index = REQUESTS.index(cancelled[0].request)
    assert results.pop(index) is None
    assert_close(results, expected[:index] + expected[index + 1 :])


@PATHS
@pytest.mark.parametrize("pooling_type", ["LAST", "ALL"])
def test_a_prompt_may_fill_the_context_and_the_whole_cache(tmp_path, pooling_type, queued):
    wide = Model(tiny_qwen3(tmp_path, use_sliding_window=False, head_dim=256))
    with as_on_a_gpu(queued):
        server = wide.serve(pooling_type, kv_cache_mb=1, max_model_len=None)
        context = server.engine.max_model_len
        assert context == server.engine.counters()["kv_tokens"]
        prompt = (_TOKENS * 3)[:context]
        results = server.run([pooling_request(prompt), REQUESTS[1]])
    assert_close(results, [F.normalize(POOL[pooling_type](wide.states_of(prompt))), wide.expected(pooling_type)[1]])
    with pytest.raises(ContextTooLong, match=f"it has {context + 1} tokens.*truncate_prompt_tokens"):
        server.engine.prepare(pooling_request([*prompt, 1]))


def test_two_shards_pool_as_one_does(model):
    server = model.serve("MEAN", tensor_parallel_size=2)
    with closing(server.engine):
        results = server.run([*REQUESTS, pooling_request(PROMPTS[4], every_token=True)])
    assert_close(results, [*model.expected("MEAN"), model.expected("ALL")[4]])


def test_each_kind_of_model_refuses_the_others_requests_with_the_remedy(model):
    with pytest.raises(InvalidRequest, match=r"gives no embeddings.*--runner pooling"):
        Pooled(model.checkpoint).engine.prepare(REQUESTS[0])
    engine = model.serve("LAST").engine
    with pytest.raises(InvalidRequest, match=r"generates no text.*/v1/embeddings"):
        engine.prepare(request((1, 2)))
    width = engine.decoder.config.hidden
    with pytest.raises(InvalidRequest, match=f"dimensions is {width + 1}, but .* 1 to {width}"):
        engine.prepare(pooling_request([1], dimensions=width + 1))
    with pytest.raises(InvalidRequest, match="dimensions must be from 1"):
        pooling_request([1], dimensions=0)


async def test_a_call_has_one_response_whatever_its_sampling_says(model):
    sampling = Sampling(n=3, max_tokens=10**6, grammar=Grammar(regex="a+"))
    async with running(pooled_as(model.checkpoint, "ALL"), max_num_batched_tokens=24) as driver:
        (response,) = [each async for each in driver.generate(replace(REQUESTS[4], sampling=sampling, prediction="a"))]
    assert (response.token_ids, response.finish_reason) == ((), FinishReason.STOP)
    assert response.timings.prefill > 0
    assert_close([rows_of(response)], model.expected("ALL")[4:])


def test_bfloat16_gives_float32_vectors_of_unit_length(model):
    (rows,) = model.serve("ALL", dtype="bfloat16").run(REQUESTS[2:3])
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-6)
    assert (rows * model.expected("ALL")[2].numpy()).sum(1).mean() > 0.99


def test_sizing_counts_the_heads_tensors_and_no_logits_or_graphs(model):
    settings = Settings("", max_num_batched_tokens=256)
    server = model.serve("ALL", max_num_batched_tokens=256)
    engine = server.engine
    engine.scheduler.add(engine.prepare(pooling_request((_TOKENS * 2)[:256])))
    batch = engine.scheduler.schedule()
    hidden = engine.runner.run(batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        engine.pooling_head.start(hidden, batch)
    changes = [event.self_cpu_memory_usage for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    allowed = sizing._step_bytes(engine.decoder, 256, settings) - sizing._pass_bytes(engine.decoder, 256)
    assert allowed / 4 < np.cumsum(changes).max() <= allowed
    with as_on_a_gpu():
        assert sizing._graph_bytes(engine.decoder, 512, settings) == 0
