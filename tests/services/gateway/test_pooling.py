import asyncio
from types import SimpleNamespace

import numpy as np

from foveal.errors import FileNeeded
from foveal.records import GenerateRequest, Header, Media, Modality, Part, Prompt
from foveal.services.gateway.inputs import intake
from foveal.services.gateway.pipeline import Pipeline, Prepared
from foveal.services.gateway.pooling import max_sim
from foveal.services.gateway.pooling_calls import PoolingCalls
from foveal.services.gateway.pooling_intake import BatchIntake
from foveal.services.gateway.pooling_request import Input
from foveal.settings import MIB, Settings
from support.images import noise, saved


def test_maxsim_sums_each_query_rows_best_product_even_if_it_is_negative():
    random = np.random.default_rng(0)
    query, document = random.normal(size=(600, 4)), random.normal(size=(2, 4))
    best = [max(row @ other for other in document) for row in query]
    assert min(best) < 0
    assert np.isclose(max_sim(query, document), sum(best))


def test_an_item_that_many_inputs_share_is_hashed_once(smolvlm, monkeypatch):
    describe, described = intake.describe, []
    monkeypatch.setattr(intake, "describe", lambda item, pixels: described.append(item) or describe(item, pixels))
    files = [saved(noise(8, 8, seed)) for seed in range(2)]
    given = [Media(Modality.IMAGE, file=files[n % 2], origin=str(n), low_detail=n > 3) for n in range(6)]
    batch = BatchIntake(Pipeline(smolvlm, Settings(""), SimpleNamespace(probe=None)), b"", b"")

    async def take():
        return [(await batch.take(Input((Part(media_index=0),), (item,)))).media[0] for item in given]

    taken = asyncio.run(take())
    assert len(described) == len({item.content_hash for item in taken}) == 2
    assert [(i.file, i.origin, i.low_detail) for i in taken] == [(i.file, i.origin, i.low_detail) for i in given]


async def test_the_clips_of_a_video_share_one_probe(smolvlm):
    probed = []

    async def probe(item, *_):
        probed.append(item)
        return Header(8, 8, (0, 1, 2), 3)

    batch = BatchIntake(Pipeline(smolvlm, Settings(""), SimpleNamespace(probe=probe)), b"", b"")
    for start in range(3):
        clip = Media(Modality.VIDEO, file=b"video", options={"start": start})
        assert (await batch.take(Input(media=(clip,)))).media[0].options == {"start": start}
    assert len(probed) == 1


async def test_a_uuid_keeps_its_item_when_another_request_gives_it_to_a_different_one(smolvlm):
    pipeline = Pipeline(smolvlm, Settings(""), SimpleNamespace(probe=None))
    batches = [BatchIntake(pipeline, b"", b"") for _ in range(2)]
    files = [saved(noise(8, 8, seed)) for seed in range(2)]

    async def take(batch, file=None):
        return (await batch.take(Input(media=(Media(Modality.IMAGE, file=file, uuid="report"),)))).media[0].file

    assert [await take(*pair) for pair in zip(batches, files, strict=True)] == files
    assert [await take(batch) for batch in batches] == files


async def test_pages_that_find_an_encoder_without_their_pdf_share_a_few_deliveries():
    file, deliveries = bytes(32 * MIB), []

    async def pool(prepared):
        (item,) = prepared.generate.media
        if not (item.file or deliveries):
            await asyncio.sleep(0)
            raise FileNeeded("")
        await asyncio.sleep(0)
        deliveries.extend(filter(None, [item.file]))
        return item.page

    pages = [Media(Modality.IMAGE, file=file, page=number) for number in range(1, 65)]
    calls = PoolingCalls(SimpleNamespace(pool=pool), [Prepared(GenerateRequest(Prompt(()), (x,)), None) for x in pages])
    assert await asyncio.gather(*map(calls.send, range(64))) == list(range(1, 65))
    assert len(deliveries) == 4  # As many as fit in 128 MiB.
