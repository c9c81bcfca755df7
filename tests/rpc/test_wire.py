from dataclasses import make_dataclass

import pytest

from foveal.errors import InvalidRequest
from foveal.records import (
    Chat,
    GenerateRequest,
    Message,
    Part,
    Plan,
    PoolingParams,
    Prompt,
    RenderRequest,
    Run,
    Sampling,
    Size,
    Span,
)
from foveal.rpc import wire
from foveal.v1 import llm_pb2, media_pb2, renderer_pb2, sampling_pb2
from support.images import media, noise

SPAN = Span(0, Plan(2, (Size(3, 4),), 1, 2), 0, 3, (Run(0, 1), Run(2, 1)))


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (
            GenerateRequest(
                Prompt((0, 1, 2), (SPAN,)), (media(noise(4, 3)),), Sampling(0, seed=-5, max_tokens=1), b"s"
            ),
            llm_pb2.GenerateRequest,
        ),
        (
            RenderRequest(Chat((Message("user", (Part(""), Part(media_index=0))),), add_generation_prompt=False)),
            renderer_pb2.RenderRequest,
        ),
        (GenerateRequest(Prompt((1,)), pooling=PoolingParams()), llm_pb2.GenerateRequest),
        (GenerateRequest(Prompt((1,)), pooling=PoolingParams(8, False, True)), llm_pb2.GenerateRequest),
        (RenderRequest(text=""), renderer_pb2.RenderRequest),
    ],
)
def test_a_record_survives_the_wire_zeros_and_all(record, kind):
    assert wire.to_record(kind.FromString(wire.to_message(record, kind).SerializeToString()), type(record)) == record


def test_unset_fields_take_the_records_defaults():
    assert wire.to_record(sampling_pb2.Sampling(top_k=3), Sampling) == Sampling(top_k=3)


def test_a_field_that_its_record_lacks_is_refused_not_ignored():
    with pytest.raises(InvalidRequest, match=r"Sampling\.top_k is not supported"):
        wire.to_record(sampling_pb2.Sampling(top_k=3), make_dataclass("Sampling", []))


def test_an_item_needs_a_modality():
    with pytest.raises(InvalidRequest, match="Modality must be one of"):
        wire.to_record(llm_pb2.GenerateRequest(media=[media_pb2.Media()]), GenerateRequest)
