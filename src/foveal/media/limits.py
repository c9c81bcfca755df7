"""Limits on an item's size. The gateway checks headers against them, and the encoder checks as it decodes."""

from dataclasses import dataclass

from foveal.records import Header, Media
from foveal.settings import Settings

MAX_SIDE = 2**18  # Resizing takes memory for each pixel along a side, however thin the image is.


@dataclass(frozen=True, slots=True)
class MediaLimits:
    settings: Settings = Settings("")

    def check(self, media: Media, header: Header) -> None:
        check_pixels(media, header, self.settings.max_image_pixels)
        self.check_frames(media, len(header.frame_times))
        self.check_seconds(media, header.duration)
        if header.sample_rate:
            self.check_samples(media, header.samples, header.sample_rate)

    def check_frames(self, media: Media, frames: int) -> None:
        if frames > (limit := self.settings.max_video_frames):
            raise media.refuse(f"has more than {limit} frames (--max-video-frames).")

    def check_pages(self, media: Media, pages: int) -> None:
        if pages > (limit := self.settings.max_pdf_pages):
            raise media.refuse(f"has {pages} pages, and the limit is {limit} (--max-pdf-pages). Send it in parts.")

    def check_seconds(self, media: Media, seconds: float) -> None:
        if seconds > (limit := self.settings.max_media_seconds):
            raise media.refuse(f"lasts more than {limit} seconds (--max-media-seconds).")

    def check_samples(self, media: Media, samples: int, sample_rate: int) -> None:
        if samples > (limit := self.settings.max_audio_samples):
            raise media.refuse(f"has more than {limit} samples (--max-audio-samples).")
        self.check_seconds(media, samples / sample_rate)

    def check_work(self, media: Media, pixels: int) -> None:
        """Limit the work of seeking. `pixels` counts every frame that must be decoded to reach the sampled frames."""
        if pixels > self.settings.max_decoded_pixels:
            remedy = "Ask for fewer frames, or give it more key frames."
            raise media.refuse(f"would take too long to decode (--max-decoded-pixels). {remedy}")


def check_pixels(media: Media, header: Header, max_pixels: int) -> None:
    if max(header.width, header.height) > MAX_SIDE:
        raise media.refuse(f"has {header.width}x{header.height} pixels, and the limit is {MAX_SIDE} along a side.")
    if header.width * header.height > max_pixels:
        raise media.refuse(
            f"has {header.width}x{header.height} pixels, and the limit is {max_pixels} (--max-image-pixels)."
        )
