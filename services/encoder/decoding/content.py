"""Converts a request's payload to tensors: the tower's input, or embeddings that the client computed itself."""

import sys
from collections.abc import Iterable

import torch
from PIL import Image

from foveal.formats.arrays import to_tensor, view_as_array
from foveal.layers.tower import Content
from foveal.media.decode import decode, decode_frames
from foveal.media.header import describe
from foveal.media.limits import MediaLimits
from foveal.media.pictures import to_pixels
from foveal.records import Array, EncodeRequest, Header, Modality


def content_of(request: EncodeRequest, limits: MediaLimits = MediaLimits()) -> Content:
    media = request.media
    frames: Iterable[torch.Tensor] = (
        map(torch.from_numpy, decode_frames(media, request.plan.frames, limits))
        if media.modality is Modality.VIDEO
        else [torch.from_numpy(decode(media, limits))]
    )
    return Content(media.modality, media.header, frames, {name: to_tensor(a) for name, a in media.extras.items()})


def content_of_page(picture: Image.Image) -> Content:
    return Content(Modality.IMAGE, Header(*picture.size), [torch.from_numpy(to_pixels(picture))])


def ready_embeddings(request: EncodeRequest, embedding_shape: tuple[int, int], dtype: torch.dtype) -> Array:
    """Validate the embeddings that a client sent, and cast them to the model's dtype."""
    media = describe(request.media, sys.maxsize)
    assert media.embeddings
    shape = (request.plan.tokens, *embedding_shape)
    # The streams may also be concatenated along the hidden dimension.
    if media.embeddings.shape not in (shape, (shape[0], 1, shape[1] * shape[2])):
        raise media.refuse(
            f"has embeddings of shape {list(media.embeddings.shape)}, and this model needs {list(shape)}: "
            "[tokens, streams, hidden]."
        )
    given = to_tensor(media.embeddings).view(shape)
    if not given.isfinite().all():
        raise media.refuse("has embeddings that are not finite.")
    if not (cast := given.to(dtype)).isfinite().all():
        raise media.refuse(f"has embeddings too large for {str(dtype).removeprefix('torch.')} (--dtype).")
    return view_as_array(cast)
