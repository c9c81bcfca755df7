import asyncio
from types import SimpleNamespace

import numpy as np

from foveal.records import Media, Modality, Part
from foveal.services.gateway.inputs import intake
from foveal.services.gateway.pipeline import Pipeline
from foveal.services.gateway.pooling import max_sim
from foveal.services.gateway.pooling_intake import BatchIntake
from foveal.services.gateway.pooling_request import Input
from foveal.settings import Settings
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
