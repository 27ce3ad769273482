"""A sound or a video is decoded whole, or refused."""

import io

import numpy as np
import pytest
import soundfile

from loadbay import BadRequest
from loadbay.models.tasks.media_input import read_sound, read_video
from tests.support.sounds import sound_file, video_file

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000)
FRAMES = list(np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8))


def test_a_variable_bit_rate_mp3_without_a_length_header_is_read_to_its_end():
    samples = np.concatenate([NOISE[:16_000], np.zeros(9 * 16_000)])
    file = sound_file(samples, "mp3", "libmp3lame", options={"write_xing": "0"}, quality=1)
    assert b"Xing" not in file
    assert read_sound(file).seconds == pytest.approx(10, abs=0.15)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("aiff", "pcm_s16be"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
        ("webm", "libopus"),
        ("mp4", "aac"),
    ],
)
def test_a_sound_is_read_whole_and_a_cut_one_is_refused(container, codec):
    file = sound_file(NOISE, container, codec)
    assert read_sound(file).seconds == pytest.approx(3, abs=0.1)
    for tenths in (2, 5, 8):
        with pytest.raises(BadRequest):
            read_sound(file[: len(file) * tenths // 10])


@pytest.mark.parametrize(
    ("kind", "subtype", "channels"),
    [
        *(("WAV", subtype, 2) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "DOUBLE", "ULAW")),
        ("WAV", "FLOAT", 10),
        ("FLAC", "PCM_24", 8),
        ("OGG", "VORBIS", 2),
        ("MP3", None, 1),
    ],
)
def test_the_samples_are_those_that_libsndfile_reads(kind, subtype, channels):
    soundfile.write(file := io.BytesIO(), np.resize(NOISE, (9000, channels)), 16_000, subtype, format=kind)
    wanted = soundfile.read(io.BytesIO(file.getvalue()), always_2d=True)[0].mean(1)
    np.testing.assert_allclose(read_sound(file.getvalue()).samples, wanted, atol=1e-4)


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f", b"\0\0\0\0"])
def test_a_wav_that_was_written_to_a_pipe_is_read_to_its_end(size):
    file = sound_file(NOISE)
    data = file.index(b"data") + 4
    assert read_sound(file[:4] + size + file[8:data] + size + file[data + 4 :]).seconds == 3


@pytest.mark.parametrize(("container", "codec"), [("flac", "flac"), ("ogg", "libopus")])
def test_a_sound_with_a_damaged_part_is_refused(container, codec):
    file = bytearray(sound_file(NOISE, container, codec))
    file[len(file) // 2] ^= 1
    with pytest.raises(BadRequest):
        read_sound(bytes(file))


def test_a_sound_past_the_limit_is_refused():
    with pytest.raises(BadRequest, match="30 minutes"):
        read_sound(sound_file(np.zeros(1801 * 1000), "flac", "flac", rate=1000))


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_video_is_read_whole_and_a_cut_one_is_refused(container):
    file = video_file(FRAMES, container)
    assert read_video(file).shape == (20, 32, 32, 3)
    with pytest.raises(BadRequest):
        read_video(file[: len(file) * 3 // 4])
