"""A tiny copy of a picture, by which a live session tells whether a frame has changed."""

from PIL import Image

from foveal.media.decode import decode
from foveal.media.limits import MediaLimits
from foveal.records import Media, Modality

_SIDE = 64


def thumbnail(media: Media, limits: MediaLimits) -> bytes:
    """The grey levels of 64 x 64 cells, row by row, whatever the picture's shape."""
    if media.modality is not Modality.IMAGE or media.is_pdf or media.page or media.embeddings:
        raise media.refuse("has no thumbnail: only a picture has one.")
    return Image.fromarray(decode(media, limits)).convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX).tobytes()
