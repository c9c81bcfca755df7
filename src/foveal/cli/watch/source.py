"""Reads a source at its own pace, and decodes its newest frame on demand.

A thread only reads packets, which is cheap, so nothing piles up in a socket or a driver. Each key frame discards the
packets that wait before it, so a slow decoder or a slow server skips ahead and never falls behind.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer

from foveal.cli.errors import CommandError
from foveal.cli.terminal import say
from foveal.cli.watch.address import SourceAddress, reason_of
from foveal.cli.watch.pictures import to_jpeg

_REOPEN_SECONDS = 1.0
_DECODE_SECONDS = 1.0  # After this long, the frame that the decoder has reached stands in for the newest.
_MAX_WAITING = 2048  # Packets. It bounds the memory for a stream that marks no key frames.
_TICKS = 1_000_000  # In a second.


@dataclass(frozen=True, slots=True)
class Frame:
    jpeg: bytes
    captured: float  # The `time.monotonic()` at which it arrived, or at which a player would show it.
    label: str  # Its position in a file, or else the time of day.


@dataclass(frozen=True, slots=True)
class _Track:
    """The decoder of one connection to the source. It outlives the container."""

    codec: Any
    aspect: Fraction  # A pixel's width over its height.


class FrameSource:
    """A camera or a stream is opened again whenever it stops. A recording ends."""

    def __init__(self, address: SourceAddress, size: int) -> None:
        self.address = address
        self._size = size
        self._container = address.open()
        has_length = bool(self._container.duration) and self._container.format.name != "rtsp"
        self._is_recording = address.kind == "file" or (address.kind == "url" and has_length)
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._waiting: deque[tuple[_Track, Any]] = deque(maxlen=_MAX_WAITING)  # Packets, or None at the end.
        self._skipped = False  # Whether packets were discarded since the decoder last took one.
        self._failure: CommandError | None = None
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def playing(self) -> bool:
        return self._reader.is_alive()

    @property
    def exhausted(self) -> bool:
        return not self.playing and not self._waiting

    def check(self) -> None:
        """Raise the error that ended a recording early, if one did."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closing.set()
        self._reader.join(1)

    def newest(self) -> Frame | None:
        """The newest frame, or None if there has been none since the last call."""
        deadline = time.monotonic() + _DECODE_SECONDS
        newest: tuple[av.VideoFrame, _Track] | None = None
        for _ in range(len(self._waiting)):
            with self._lock:
                if not self._waiting or time.monotonic() > deadline or (newest and self._skipped):
                    break
                track, packet = self._waiting.popleft()
                skipped, self._skipped = self._skipped, False
            if skipped:
                track.codec.flush_buffers()
            with suppress(av.FFmpegError):  # A damaged packet costs only its own frames.
                for frame in track.codec.decode(packet):
                    newest = frame, track
        return self._encode(*newest) if newest else None

    def _encode(self, frame: av.VideoFrame, track: _Track) -> Frame:
        jpeg = to_jpeg(frame, track.aspect, self._size)
        now = time.monotonic()
        captured = now if frame.pts is None else frame.pts / _TICKS
        if self._is_recording:
            minutes, tenths = divmod(max(round(10 * (captured - self._began)), 0), 600)
            label = f"{minutes}:{tenths / 10:04.1f}"
        else:
            label = time.strftime("%H:%M:%S", time.localtime(time.time() - (now - captured)))
        return Frame(jpeg, min(captured, now), label)

    def _read(self) -> None:
        container: InputContainer | None = self._container
        while container:
            with container:
                reason = self._play(container)
            if self._is_recording or self._closing.is_set():
                if reason:
                    self._failure = CommandError(f"Cannot read the rest of {self.address.name} ({reason}).")
                return
            say(f"Lost {self.address.name} ({reason or 'it ended'}). Opening it again.")
            container = self._reopen()

    def _reopen(self) -> InputContainer | None:
        while not self._closing.wait(_REOPEN_SECONDS):
            with suppress(CommandError):
                container = self.address.open()
                say(f"Watching {self.address.name} again.")
                return container
        return None

    def _play(self, container: InputContainer) -> str | None:
        """Queue packets until the source stops. Returns the reason, if that was an error."""
        stream: Any = container.streams.best("video")
        track = _Track(stream.codec_context, Fraction(stream.sample_aspect_ratio or 1))
        packets = (packet for packet in container.demux(stream) if packet.size)
        timed = self._paced(packets, stream) if self._is_recording else ((each, time.monotonic()) for each in packets)
        try:
            for packet, captured in timed:
                if self._closing.is_set():
                    return None
                is_key = packet.is_keyframe
                if self.address.kind == "camera":  # Its packets are the driver's buffers, which go with the container.
                    packet = av.Packet(bytes(packet))
                packet.pts = round(captured * _TICKS)  # The decoder passes it on to the packet's own frame.
                with self._lock:
                    if is_key and self._waiting:
                        self._waiting.clear()
                        self._skipped = True
                    self._waiting.append((track, packet))
        except (av.FFmpegError, OSError) as error:
            return reason_of(error)
        with self._lock:
            self._waiting.append((track, None))  # It flushes the decoder's last frames.
        return None

    def _paced(self, packets: Iterator[Any], stream: Any) -> Iterator[tuple[Any, float]]:
        """Yield each packet when a player would decode it, with the time at which the player would show it."""
        interval = 1 / float(stream.guessed_rate or 25)
        may_jump = stream.container.format.flags & av.format.Flags.ts_discont.value  # As joined MPEG-TS files do.
        last: float | None = None
        position = 0.0
        for packet in packets:
            ticks = packet.dts if packet.pts is None else packet.pts
            stamp = (last or 0) + interval if ticks is None else float(ticks * stream.time_base)
            step = 0 if last is None else stamp - last
            position += interval if may_jump and not -10 * interval < step < 10 else step
            last = stamp
            lead = 0 if ticks is None or packet.dts is None else float((ticks - packet.dts) * stream.time_base)
            self._closing.wait(self._began + position - lead - time.monotonic())
            yield packet, self._began + position
