"""What the SOURCE argument means to FFmpeg, and a name for it that holds no password."""

import os
import re
import sys
from dataclasses import dataclass, field
from typing import Literal

import av
from av.container import InputContainer

from foveal.cli.errors import CommandError

_TIMEOUT = 15  # In seconds, to open a source and for each read.
_REMEDIES = {
    "camera": "Check that it is plugged in, that you may use it, and that no other program does.",
    "url": "Check its address, user and password, and percent-encode any @, /, ? or # in the last two.",
    "file": "Give a video file, a camera's number such as 0, or a URL such as rtsp://HOST/PATH.",
}


@dataclass(frozen=True, slots=True)
class SourceAddress:
    kind: Literal["camera", "url", "file"]
    name: str  # For messages.
    location: str = field(repr=False)
    format: str | None = None
    options: dict[str, str] = field(default_factory=dict)

    def open(self) -> InputContainer:
        try:
            container = av.open(
                self.location, "r", self.format, options=self.options, timeout=_TIMEOUT, metadata_errors="replace"
            )
        except (av.FFmpegError, OSError, ValueError) as error:
            raise CommandError(f"Cannot open {self.name} ({reason_of(error)}). {_REMEDIES[self.kind]}") from None
        if (stream := container.streams.best("video")) is None or stream.codec_context is None:
            container.close()
            raise CommandError(f"There is no video that can be decoded in {self.name}. {_REMEDIES['file']}")
        return container


def reason_of(error: Exception) -> str:
    """PyAV's own message ends with the whole URL, password included."""
    if isinstance(error, av.ExitError):
        return f"no data for {_TIMEOUT} s"
    return getattr(error, "strerror", None) or type(error).__name__


def parse_source(text: str) -> SourceAddress:
    if url := re.fullmatch(r"([A-Za-z][A-Za-z0-9+]*)://(.*)", text, re.DOTALL):
        scheme, rest = url[1].lower(), url[2]
        # Over UDP, a lost packet smears the picture, and a firewall often passes none.
        options = {"rtsp_flags": "prefer_tcp"} if scheme == "rtsp" else {}
        return SourceAddress("url", _url_name(scheme, rest), f"{scheme}://{rest}", options=options)
    if text.isdecimal() and not os.path.isfile(text):
        if sys.platform == "darwin":
            return SourceAddress("camera", f"camera {text}", f"{text}:none", "avfoundation", {"framerate": "30"})
        text = f"/dev/video{text}"
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return SourceAddress("camera", f"camera {text}", text, "v4l2")
    is_mistyped_url = not os.path.exists(text) and re.search("[:@=]", text)
    # Without the prefix, FFmpeg takes whatever precedes a colon in the file's name for a protocol.
    return SourceAddress("file", "SOURCE" if is_mistyped_url else text, f"file:{text}")


def _url_name(scheme: str, rest: str) -> str:
    """Only the host is named, since some cameras take their password in the path or the query.

    An @ after the host may end a password that has a / in it. Then what looks like the host is not named either.
    """
    found = re.fullmatch(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?)(?:[/?#][^@]*)?", rest)
    return f"{scheme}://{found[1]}" if found else f"the {scheme} stream"
