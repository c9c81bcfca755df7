"""The content parts of a message, in OpenAI's and vLLM's forms. A media part converts to an item and its source."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from foveal.errors import InvalidRequest
from foveal.records import Header, Media, Modality
from foveal.services.gateway.dialects.objects import Object, not_served, or_string
from foveal.services.gateway.request import Source

MAX_LISTED_FRAMES = 2048
_LISTED_FPS = 1.0  # The default frame rate of a video that is given as a list of images.
_SAMPLING = ("num_frames", "start", "end")  # The options of a video, whether it is a file or a list.
_INLINE = "data:;base64,"
_FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's form of a video: base64 images with commas between them.

Seconds = Annotated[float, Field(ge=0, le=1e6)]
Fps = Annotated[float, Field(ge=1e-3, le=1e3)]
Side = Annotated[int, Field(ge=1, le=65535)]
_url = or_string(lambda url: {"url": url})


def as_data_url(data: str) -> str:
    """`data` is a data URL already, or bare base64, or empty."""
    return data if not data or data.startswith("data:") else _INLINE + data


class TextPart(Object):
    type: Literal["text"]
    text: str


class MediaPart(Object):
    """A part's data may be left out, if an earlier request sent that data with the same `uuid`."""

    uuid: Annotated[str, Field(max_length=256)] = ""

    def item(self) -> tuple[Media, Source]:
        raise NotImplementedError


class Url(Object):
    url: str = ""


class ImageUrl(Url):
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(MediaPart):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, _url] = ImageUrl()

    def item(self) -> tuple[Media, Source]:
        return Media(Modality.IMAGE, low_detail=self.image_url.detail == "low"), self.image_url.url


class VideoUrl(ImageUrl):
    fps: Fps | None = None
    num_frames: int | None = None
    start: Seconds | None = None
    end: Seconds | None = None


class VideoPart(MediaPart):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl, _url] = VideoUrl()

    def item(self) -> tuple[Media, Source]:
        video = self.video_url
        if not video.url.startswith(_FRAME_LIST):
            options = video.model_dump(include={"fps", *_SAMPLING}, exclude_none=True)
            return Media(Modality.VIDEO, options=options, low_detail=video.detail == "low"), video.url
        if video.url.count(",") > MAX_LISTED_FRAMES:
            raise InvalidRequest(f"A video may list at most {MAX_LISTED_FRAMES} frames.", param="messages")
        frames = [_INLINE + frame for frame in video.url.removeprefix(_FRAME_LIST).split(",")]
        fields = video.model_dump(include={"fps", "detail", *_SAMPLING})
        return FramesPart.model_validate({"type": "video", "video": frames, **fields}).item()


class FramesPart(MediaPart):
    """A video as images, which were taken at `fps` or at the `timestamps`."""

    type: Literal["video"]
    video: Annotated[list[str], Field(max_length=MAX_LISTED_FRAMES, fail_fast=True)] = []
    fps: Fps = _LISTED_FPS
    timestamps: Annotated[list[Seconds], Field(max_length=MAX_LISTED_FRAMES)] = []
    num_frames: int | None = None
    start: Seconds | None = None
    end: Seconds | None = None
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @model_validator(mode="after")
    def _one_time_for_each_frame(self) -> Any:
        times = self.timestamps
        if times and (len(times) != len(self.video) or any(a >= b for a, b in pairwise(times))):
            raise ValueError("timestamps must rise, and have one time for each frame")
        return self

    def item(self) -> tuple[Media, Source]:
        times = tuple(self.timestamps or (index / self.fps for index in range(len(self.video))))
        step = times[-1] - times[-2] if len(times) > 1 else 1 / self.fps
        header = Header(frame_times=times, duration=times[-1] + step, sampled=True) if times else Header()
        options = self.model_dump(include={*_SAMPLING}, exclude_none=True)
        return Media(Modality.VIDEO, header=header, options=options, low_detail=self.detail == "low"), (*self.video,)


class AudioPart(MediaPart):
    type: Literal["audio_url"]
    audio_url: Annotated[Url, _url] = Url()

    def item(self) -> tuple[Media, Source]:
        return Media(Modality.AUDIO), self.audio_url.url


class InputAudio(Object):
    data: str = ""  # Bare base64 for OpenAI, and a data URL for some other servers.

    @property
    def url(self) -> str:
        return as_data_url(self.data)


class InputAudioPart(MediaPart):
    type: Literal["input_audio"]
    input_audio: InputAudio = InputAudio()

    def item(self) -> tuple[Media, Source]:
        return Media(Modality.AUDIO), self.input_audio.url


class File(Object):
    file_id: Annotated[Any, not_served("The server stores no files: give the PDF in base64, as file_data.")] = None
    file_data: str = ""


class FilePart(MediaPart):
    """A PDF."""

    type: Literal["file"]
    file: File = File()

    def item(self) -> tuple[Media, Source]:
        return Media(Modality.IMAGE, is_pdf=True), as_data_url(self.file.file_data)


class Embeds(Object):
    """Precomputed image embeddings.

    Any extra field is a base64 array that the model needs, such as `image_grid_thw`.
    """

    __pydantic_extra__: dict[str, str] = Field(init=False)
    image_embeds: str = ""
    image_size: tuple[Side, Side] | None = None  # Width and height of the image that they were made from.
    detail: Literal["auto", "low", "high", "original"] = "auto"


class EmbedsPart(MediaPart):
    type: Literal["image_embeds"]
    image_embeds: Annotated[Embeds, or_string(lambda data: {"image_embeds": data})] = Embeds()

    def item(self) -> tuple[Media, Source]:
        given = self.image_embeds
        arrays = {"": given.image_embeds, **(given.model_extra or {})} if given.image_embeds else {}
        media = Media(Modality.IMAGE, header=Header(*given.image_size or (0, 0)), low_detail=given.detail == "low")
        return media, {name: _INLINE + data for name, data in arrays.items()}


Part = Annotated[
    TextPart | ImagePart | VideoPart | FramesPart | AudioPart | InputAudioPart | FilePart | EmbedsPart,
    Field(discriminator="type"),
]
