"""A request's sound or video file, decoded whole in this process."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np

from loadbay.model import BadRequest

MAX_SECONDS = 1800
MAX_SAMPLES = 64_000_000
MAX_VIDEO_PIXELS = 200_000_000

_RATES = range(1000, 384_001)
# Other formats, such as playlists, may name files and URLs for the decoder to open.
_SOUND_FORMATS = "wav,w64,aiff,au,caf,flac,ogg,mp3,aac,mov,mp4,matroska,webm"
_VIDEO_FORMATS = "mov,mp4,matroska,webm,avi"
_NOT_A_SOUND = "The file is not a WAV, FLAC, Ogg, MP3, M4A or WebM sound, or is damaged."
_NOT_A_VIDEO = "The file is not an MP4, WebM, Matroska or AVI video, or is damaged."
_DAMAGED = "A part of the file is damaged."
_CUT_SHORT = "The file ends before its header says that it does. Send all of it."
# For the other formats, FFmpeg guesses the duration from the file's size.
_STATE_THEIR_DURATION = {"flac", "aiff", "mov", "matroska"}
_MP3_LENGTH_HEADER = re.compile(rb"(Xing|Info)\x00\x00\x00|VBRI\x00\x01")
_SLACK_SECONDS = 0.1
# FFmpeg skips what is damaged in these formats, and only the count of samples shows it.
_GAP_SECONDS = {"flac": 1e-6, "ogg": _SLACK_SECONDS}
# A program that writes to a pipe cannot know the size, and gives 0 or about this much or more.
_UNKNOWN_SIZE = 0x7FFF_0000
_OGG_HEADER = 27


@dataclass(frozen=True)
class Sound:
    samples: Any
    """One channel, as a float32 array."""
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at(self, rate: int) -> Any:
        import soxr

        return self.samples if rate == self.rate else soxr.resample(self.samples, self.rate, rate)


def read_sound(content: bytes, most_samples: int = MAX_SAMPLES) -> Sound:
    """Channels are averaged."""
    import av

    mixed, count, rate = bytearray(), 0, 0
    to_floats = av.AudioResampler("flt")
    with _opened(content, _SOUND_FORMATS, _NOT_A_SOUND) as container:
        if len(container.streams.audio) > 1:
            raise BadRequest("The file has several sound tracks. Send one.")
        stream = container.streams.audio[0]
        for frame in _frames(container, stream, content):
            if frame.sample_rate not in _RATES:
                raise BadRequest(
                    f"The sound has {frame.sample_rate:,} samples a second. Send 1,000 to 384,000."
                )
            if rate not in (0, frame.sample_rate):
                raise BadRequest("The sound's sampling rate changes midway.")
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            count += frame.samples
            if count > MAX_SECONDS * rate or count * channels > most_samples:
                raise BadRequest(
                    f"A sound may have {MAX_SECONDS // 60} minutes, and {most_samples:,} samples."
                )
            for floats in to_floats.resample(frame):
                mixed += floats.to_ndarray().reshape(-1, channels).mean(1).tobytes()
        stated = float((stream.duration or 0) * stream.time_base)
        if rate and stated > count / rate + _GAP_SECONDS.get(container.format.name, stated):
            raise BadRequest(_DAMAGED)
    samples = np.frombuffer(mixed, np.float32)
    if not len(samples) or not np.isfinite(samples).all():
        raise BadRequest("The sound is empty, or has samples that are not numbers.")
    return Sound(samples, rate)


def read_video(content: bytes) -> Any:
    """Every frame, as one array of [frames, height, width, 3]."""
    too_large = f"A video may have {MAX_VIDEO_PIXELS:,} pixels in all of its frames."
    pixels, count = bytearray(), 0
    with _opened(content, _VIDEO_FORMATS, _NOT_A_VIDEO) as container:
        stream = container.streams.video[0]
        width, height = stream.width, stream.height
        if max(1, stream.frames) * width * height > MAX_VIDEO_PIXELS:
            raise BadRequest(too_large)
        for frame in _frames(container, stream, content):
            count += max(width * height, frame.width * frame.height)
            if count > MAX_VIDEO_PIXELS:
                raise BadRequest(too_large)
            pixels += frame.to_ndarray(format="rgb24", width=width, height=height).tobytes()
        if not pixels:
            raise BadRequest(_NOT_A_VIDEO)
        return np.frombuffer(pixels, np.uint8).reshape(-1, height, width, 3)


@contextmanager
def _opened(content: bytes, formats: str, refusal: str) -> Iterator[Any]:
    import av

    if _lacks_bytes(content):
        raise BadRequest(_CUT_SHORT)
    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    try:
        with av.open(BytesIO(content), "r", options=options, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, IndexError, ValueError):
        raise BadRequest(refusal) from None


def _frames(container: Any, stream: Any, content: bytes) -> Iterator[Any]:
    """FFmpeg by itself hides damage, and takes an early end for the end."""
    if stream.codec_context is None:
        raise BadRequest("The file's codec is not known.")
    stream.codec_context.options = {"err_detect": "crccheck+explode"}
    end = 0.0
    for packet in container.demux():
        if packet.pts is not None:  # The last packet's own duration is not always known, hence twice it.
            end = max(end, float((packet.pts + 2 * (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise BadRequest(_DAMAGED)
                yield frame
    name = container.format.name.partition(",")[0]
    is_stated = name in _STATE_THEIR_DURATION or (name == "mp3" and _MP3_LENGTH_HEADER.search(content))
    if is_stated and (container.duration or 0) / 1e6 > end + _SLACK_SECONDS:
        raise BadRequest(_CUT_SHORT)


def _lacks_bytes(content: bytes) -> bool:
    """For WAV, AVI and Ogg, whose duration FFmpeg takes from what is there."""
    if content.startswith(b"RIFF"):
        return len(content) < int.from_bytes(content[4:8], "little") < _UNKNOWN_SIZE
    if content.startswith(b"OggS"):
        page = content[content.rfind(b"OggS\0") :]
        if len(page) < _OGG_HEADER:
            return True
        segments = page[_OGG_HEADER - 1]
        return len(page) < _OGG_HEADER + segments + sum(page[_OGG_HEADER : _OGG_HEADER + segments])
    return False
