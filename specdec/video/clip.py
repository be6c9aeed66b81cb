"""Finds and decodes a clip's frames, one at a time. No duration, frame count or index in a header is believed."""

import io
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av import FFmpegError, VideoFrame
from av.stream import Disposition

from specdec.errors import InvalidRequestError
from specdec.protocol.media import MediaLimits
from specdec.video.display import check_size
from specdec.video.sampling import TIME_TOLERANCE, Timeline

# FFmpeg's name for each. Playlists and other formats that point at further files are absent on purpose.
_CONTAINERS = {
    "mov": "MP4, MOV",
    "matroska": "MKV, WebM",
    "avi": "AVI",
    "mpegts": "MPEG-TS",
    "mpeg": "MPEG-PS",
    "flv": "FLV",
    "ogg": "Ogg",
    "asf": "WMV",
    "gif": "GIF",
    "apng": "APNG",
}
_UNKNOWN = -(2**63)


class MisleadingPacketsError(Exception):
    """The frames that decode are not those that the packets announce."""


class Clip:
    """Decodes every frame once to learn the timeline, and again to fetch some."""

    def __init__(self, data: bytes, limits: MediaLimits) -> None:
        self._data = data
        self._limits = limits
        with self._open() as stream:
            check_size("video", stream.codec_context.width, stream.codec_context.height, limits.max_pixels)
            self.pixel_aspect: Fraction | None = stream.sample_aspect_ratio
            self._tick: Fraction = stream.time_base
            self._usual_length = max(1, round(1 / (stream.guessed_rate or 25) / self._tick))
            self.timeline = self._survey(stream)

    def frames(self, indices: np.ndarray) -> Iterator[VideoFrame]:
        """The frames at these rising indices of the timeline."""
        wanted = set(indices.tolist())
        with self._open() as stream:
            for index, frame in zip(range(max(wanted) + 1), self._decode_all(stream), strict=False):
                if index in wanted:
                    yield frame

    def _survey(self, stream: Any) -> Timeline:
        stamps, lengths = array("q"), array("q")
        for frame in self._decode_all(stream):
            stamps.append(_UNKNOWN if frame.pts is None else frame.pts)
            lengths.append(frame.duration)
        if not stamps:
            raise InvalidRequestError("video: none of its frames decodes; the file is damaged or cut off")
        if _UNKNOWN in stamps or len(np.unique(stamps)) < len(stamps):
            # Like a player, show each frame for its own length.
            known_lengths = np.where(np.asarray(lengths) > 0, lengths, self._usual_length)
            return self._timeline(np.cumsum(known_lengths) - known_lengths, known_lengths[-1])
        return self._timeline(np.sort(stamps), lengths[-1])

    def _timeline(self, stamps: np.ndarray, last_length: int) -> Timeline:
        ticks = stamps.astype(np.float64) - stamps[0]
        if last_length <= 0:
            last_length = np.median(np.diff(ticks)) if len(ticks) > 1 else self._usual_length
        borders = np.append(ticks, ticks[-1] + last_length) * self._tick.numerator / self._tick.denominator
        duration = float(borders[-1])
        if duration > 0.5 and abs(duration - round(duration)) < 2 * TIME_TOLERANCE:
            duration = float(round(duration))  # prompts state whole seconds, rounded down
        if duration > (limit := self._limits.max_seconds):
            raise InvalidRequestError(f"video: it lasts {duration:g} seconds, more than the limit of {limit:g}")
        return Timeline(borders[:-1], duration)

    def _decode_all(self, stream: Any) -> Iterator[VideoFrame]:
        for packet in _packets(stream):
            yield from self._decode(stream, packet)
        yield from self._decode(stream, None)

    def _decode(self, stream: Any, packet: Any) -> Sequence[VideoFrame]:
        """No frames for a damaged packet. `None` drains the decoder."""
        try:
            frames = stream.codec_context.decode(packet)
        except FFmpegError:
            return []
        for frame in frames:
            check_size("video", frame.width, frame.height, self._limits.max_pixels)
        return frames

    @contextmanager
    def _open(self) -> Iterator[Any]:
        guards = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}
        # Bounds what a decoder allocates. It counts its padding too, so `check_size` draws the exact line.
        allocation = {"max_pixels": str(min(2 * self._limits.max_pixels + 2**20, 2**31 - 1))}
        try:
            container = av.open(io.BytesIO(self._data), "r", options=guards | allocation, metadata_errors="ignore")
        except (FFmpegError, OSError, ValueError) as error:
            formats = ", ".join(_CONTAINERS.values())
            raise InvalidRequestError(f"video: the file is damaged, or in none of the formats {formats}") from error
        with container:
            streams = [
                stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic
            ]
            if not streams:
                raise InvalidRequestError("video: the file holds no video stream")
            stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
            if stream.codec_context is None:
                raise InvalidRequestError("video: its codec is not supported")
            stream.codec_context.options = allocation
            stream.codec_context.thread_count = 1  # threads conceal damage differently from run to run
            yield stream


class SkimmedClip(Clip):
    """Reads the timeline off the packets, and decodes only those that lead to a wanted frame.

    That is far quicker for a long clip. It raises `MisleadingPacketsError` if a frame fails to bear them out.
    """

    def _survey(self, stream: Any) -> Timeline:
        records = array("q")
        for packet in _packets(stream):
            if packet.pts is None:
                raise MisleadingPacketsError
            records.extend((packet.pts, packet.duration or 0, packet.is_keyframe, packet.is_discard))
        self._stamps, lengths, is_key, is_hidden = np.asarray(records).reshape(-1, 4).T
        self._keys = np.flatnonzero(is_key)
        visible = np.flatnonzero(is_hidden == 0)
        self._packet_of_frame = visible[np.argsort(self._stamps[visible])]
        is_ordered = (np.diff(self._stamps[self._keys]) > 0).all() and len(np.unique(self._stamps)) == len(is_key)
        if not (len(visible) and len(self._keys) and is_ordered):
            raise MisleadingPacketsError
        return self._timeline(self._stamps[self._packet_of_frame], lengths[self._packet_of_frame[-1]])

    def frames(self, indices: np.ndarray) -> Iterator[VideoFrame]:
        wanted = set(self._stamps[self._packet_of_frame[indices]].tolist())
        # The first and the last frame vouch for the timeline.
        packets = self._packet_of_frame[np.union1d(indices, [0, len(self._packet_of_frame) - 1])]
        awaited, previous = self._stamps[packets][::-1].tolist(), _UNKNOWN
        with self._open() as stream:
            for frame in self._decode_towards(stream, packets):
                if frame.pts is None or frame.pts <= previous or frame.pts > awaited[-1]:
                    break
                if (previous := frame.pts) in wanted:
                    yield frame
                if frame.pts == awaited[-1]:
                    awaited.pop()
                if not awaited:
                    return
        raise MisleadingPacketsError

    def _decode_towards(self, stream: Any, packets: np.ndarray) -> Iterator[VideoFrame]:
        # By display time, since a frame shown before its key frame needs the one before that.
        keys = np.searchsorted(self._stamps[self._keys], self._stamps[packets], "right") - 1
        is_needed = np.zeros(len(self._stamps) + 1, bool)
        for key, last in zip(keys, packets, strict=True):
            is_needed[self._keys[key] if key >= 0 else 0 : last + 1] = True
        for index, packet in enumerate(_packets(stream)):
            if is_needed[index]:
                yield from self._decode(stream, packet)
                if not is_needed[index + 1]:
                    yield from self._decode(stream, None)
                    stream.codec_context.flush_buffers()


def _packets(stream: Any) -> Iterator[Any]:
    """Up to where the file is cut off."""
    with suppress(FFmpegError):
        yield from (packet for packet in stream.container.demux(stream) if packet.size)
