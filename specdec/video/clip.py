"""Finds and decodes a clip's frames, one at a time. No duration, frame count or index in a header is believed."""

import io
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from typing import Any

import av
import numpy as np
from av import FFmpegError
from av.stream import Disposition

from specdec.errors import InvalidRequestError
from specdec.protocol.media import MediaLimits
from specdec.video.frames import Frame, FrameDecoder, allocation_options, check_size, has_alpha_stream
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
_UNKNOWN = -(2**63)  # a timestamp before any other
_DEFAULT_FPS = 25


class CannotSkimError(Exception):
    """The packets alone do not tell which frames there are, or how to reach them."""


class Clip:
    """Decodes every frame once to learn the timeline, and again to fetch some.

    Timestamps and durations are in ticks of the stream's time base until they become a `Timeline`.
    """

    def __init__(self, data: bytes, limits: MediaLimits) -> None:
        self._data = data
        self._limits = limits
        with self._open() as stream:
            check_size("video", stream.codec_context.width, stream.codec_context.height, limits.max_pixels)
            self._time_base: Fraction = stream.time_base
            frame_rate = stream.guessed_rate or _DEFAULT_FPS
            self._usual_duration = max(1, round(1 / frame_rate / self._time_base))
            self.timeline = self._read_timeline(stream)

    def frames(self, indices: np.ndarray) -> Iterator[Frame]:
        """The frames at these rising indices of the timeline."""
        wanted = set(indices.tolist())
        with self._open() as stream:
            for index, frame in enumerate(islice(self._decode_all(stream), max(wanted) + 1)):
                if index in wanted:
                    yield frame

    def _read_timeline(self, stream: Any) -> Timeline:
        timestamps = array("q")
        durations = array("q")
        for frame in self._decode_all(stream):
            timestamps.append(_UNKNOWN if frame.picture.pts is None else frame.picture.pts)
            durations.append(frame.picture.duration)
        if not timestamps:
            raise InvalidRequestError("video: none of its frames decodes; the file is damaged or cut off")
        if _UNKNOWN in timestamps or _has_repeats(np.asarray(timestamps)):
            # Like a player, show each frame for its own duration.
            known_durations = np.where(np.asarray(durations) > 0, durations, self._usual_duration)
            starts = np.cumsum(known_durations) - known_durations
            return self._timeline(starts, known_durations[-1])
        return self._timeline(np.sort(timestamps), durations[-1])

    def _timeline(self, timestamps: np.ndarray, last_duration: int) -> Timeline:
        ticks = timestamps.astype(np.float64) - timestamps[0]
        if last_duration <= 0:
            last_duration = np.median(np.diff(ticks)) if len(ticks) > 1 else self._usual_duration
        borders = np.append(ticks, ticks[-1] + last_duration) * self._time_base.numerator / self._time_base.denominator
        duration = float(borders[-1])
        if duration > 0.5 and abs(duration - round(duration)) < 2 * TIME_TOLERANCE:
            duration = float(round(duration))  # prompts state whole seconds, rounded down
        limit = self._limits.max_seconds
        if duration > limit:
            raise InvalidRequestError(f"video: it lasts {duration:g} seconds, more than the limit of {limit:g}")
        return Timeline(borders[:-1], duration)

    def _decode_all(self, stream: Any) -> Iterator[Frame]:
        decoder = FrameDecoder(stream, self._limits.max_pixels)
        for packet in _packets(stream):
            yield from decoder.decode(packet)
        yield from decoder.drain()

    @contextmanager
    def _open(self) -> Iterator[Any]:
        options = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}
        options |= allocation_options(self._limits.max_pixels)
        try:
            container = av.open(io.BytesIO(self._data), "r", options=options, metadata_errors="ignore")
        except (FFmpegError, OSError, ValueError) as error:
            formats = ", ".join([*_CONTAINERS.values(), "WebP"])
            raise InvalidRequestError(f"video: the file is damaged, or in none of the formats {formats}") from error
        with container:
            yield _main_stream(container)


class SkimmedClip(Clip):
    """Reads the timeline off the packets, and decodes only those that lead to a wanted frame.

    That is far quicker for a long clip. It raises `CannotSkimError` if a frame fails to bear the packets out.
    """

    def _read_timeline(self, stream: Any) -> Timeline:
        if has_alpha_stream(stream):
            raise CannotSkimError  # that stream's key frames need not be the colours'
        records = array("q")
        for packet in _packets(stream):
            if packet.pts is None:
                raise CannotSkimError
            records.extend((packet.pts, packet.duration or 0, packet.is_keyframe, packet.is_discard))
        self._timestamps, durations, is_key, is_hidden = np.asarray(records).reshape(-1, 4).T
        self._key_packets = np.flatnonzero(is_key)
        visible = np.flatnonzero(is_hidden == 0)
        if len(visible) == 0 or len(self._key_packets) == 0:
            raise CannotSkimError
        keys_are_in_order = (np.diff(self._timestamps[self._key_packets]) > 0).all()
        if not keys_are_in_order or _has_repeats(self._timestamps):
            raise CannotSkimError
        self._packet_of_frame = visible[np.argsort(self._timestamps[visible])]
        return self._timeline(self._timestamps[self._packet_of_frame], durations[self._packet_of_frame[-1]])

    def frames(self, indices: np.ndarray) -> Iterator[Frame]:
        wanted = set(self._timestamps[self._packet_of_frame[indices]].tolist())
        # The first and the last frame vouch for the timeline.
        last_index = len(self._packet_of_frame) - 1
        packets = self._packet_of_frame[np.union1d(indices, [0, last_index])]
        awaited = deque(self._timestamps[packets].tolist())
        previous = _UNKNOWN
        with self._open() as stream:
            for frame in self._decode_towards(stream, packets):
                timestamp = frame.picture.pts
                if timestamp is None or not previous < timestamp <= awaited[0]:
                    break
                previous = timestamp
                if timestamp in wanted:
                    yield frame
                if timestamp == awaited[0]:
                    awaited.popleft()
                if not awaited:
                    return
        raise CannotSkimError

    def _decode_towards(self, stream: Any, packets: np.ndarray) -> Iterator[Frame]:
        # By display time, since a frame shown before its key frame needs the one before that.
        keys = np.searchsorted(self._timestamps[self._key_packets], self._timestamps[packets], "right") - 1
        is_needed = np.zeros(len(self._timestamps) + 1, bool)
        for key, last in zip(keys, packets, strict=True):
            first = self._key_packets[key] if key >= 0 else 0
            is_needed[first : last + 1] = True
        decoder = FrameDecoder(stream, self._limits.max_pixels)
        for index, packet in enumerate(_packets(stream)):
            if is_needed[index]:
                yield from decoder.decode(packet)
                if not is_needed[index + 1]:
                    yield from decoder.drain()


def _main_stream(container: Any) -> Any:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise InvalidRequestError("video: the file holds no video stream")
    defaults = [stream for stream in streams if stream.disposition & Disposition.default]
    stream = (defaults or streams)[0]
    if stream.codec_context is None:
        raise InvalidRequestError("video: its codec is not supported")
    return stream


def _packets(stream: Any) -> Iterator[Any]:
    """Up to where the file is cut off."""
    with suppress(FFmpegError):
        yield from (packet for packet in stream.container.demux(stream) if packet.size)


def _has_repeats(values: np.ndarray) -> bool:
    return len(np.unique(values)) < len(values)
