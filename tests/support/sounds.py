"""Sound and video files, made with PyAV."""

import io

import av
import numpy as np


def sound_file(samples, container="wav", codec="pcm_s16le", rate=16_000, options=None, quality=None):
    """`quality` turns on a variable bit rate."""
    with av.open(file := io.BytesIO(), "w", container, options or {}) as output:
        settings = {} if quality is None else {"flags": "+qscale", "global_quality": str(quality * 118)}
        stream = output.add_stream(codec, rate, settings, layout="mono")
        for start in range(0, len(samples), 1 << 16):
            frame = av.AudioFrame.from_ndarray(
                np.float32(samples[None, start : start + (1 << 16)]), "flt", "mono"
            )
            frame.sample_rate, frame.pts = rate, start
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def video_file(frames, container="mp4", codec="mpeg4"):
    height, width = frames[0].shape[:2]
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=10, width=width, height=height)
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        output.mux(stream.encode())
    return file.getvalue()
