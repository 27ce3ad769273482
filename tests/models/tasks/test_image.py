import io
import json
import struct
import zlib
from base64 import b64encode, encodebytes
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from loadbay import BadRequest, Request
from loadbay.failures import LoadError

TASK = {"task": "image-classification", "size": 28}
KINDS = ["WEBP", "GIF", "TIFF", "BMP", "JPEG2000", "PPM"]
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 71, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def claiming(width, height):
    png = saved(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.fixture(scope="module")
def module():
    return torch.jit.trace(nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 3)), torch.ones(1, 3, 28, 28))


@pytest.fixture(scope="module")
def pixels(assemble, module):
    task, _ = assemble(module, **TASK)
    return lambda *args, **kwargs: task.preprocess(Request(*args, **kwargs))


def test_every_way_to_send_an_image_gives_the_same_input(pixels):
    png = saved(PHOTO)
    text = b64encode(png).decode()
    bodies = [text, encodebytes(png), f"data:image/png;base64,{text}", {"image": text}, json.dumps(text)]
    for found in [*map(pixels, bodies), pixels(files={"image": png, "request_id": b"x"})]:
        assert torch.equal(found, pixels(png))


def test_every_pixel_format_is_read_as_it_looks(pixels):
    grey, palette = PHOTO.convert("L"), PHOTO.convert("P")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for image, looks in [(grey, grey), (deep, grey), (palette, palette), (PHOTO.convert("RGBA"), PHOTO)]:
        assert torch.equal(pixels(saved(image)), pixels(saved(looks.convert("RGB"))))
    cmyk = saved(PHOTO.convert("CMYK"), "JPEG", quality=100)
    torch.testing.assert_close(pixels(cmyk), pixels(saved(PHOTO)), atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_file_format_gives_the_same_input(pixels, kind):
    image = PHOTO.convert("P").convert("RGB")  # in as few colours as a GIF holds
    file = saved(image, kind, lossless=True)
    for body in (file, b64encode(file)):
        assert torch.equal(pixels(body), pixels(saved(image)))


def test_a_16_bit_tiff_is_read_as_it_looks(pixels):
    deep = Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 257)
    assert torch.equal(pixels(saved(deep, "TIFF")), pixels(saved(PHOTO.convert("L"))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@given(st.dictionaries(st.integers(0, 150), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_refused(pixels, kind, changes):
    file = bytes(changes.get(at, byte) for at, byte in enumerate(saved(PHOTO.resize((12, 12)), kind)))
    with suppress(BadRequest):
        assert pixels(file).shape == (3, 28, 28)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied(pixels, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(PHOTO.rotate(90, expand=True), kind, exif=exif, lossless=True)
    assert torch.equal(pixels(file), pixels(saved(PHOTO)))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "empty"),
        (b"hello!", "not an image"),
        (saved(PHOTO, "EPS"), "formats are JPEG, PNG, WEBP, GIF, TIFF, BMP"),
        (saved(PHOTO, "TIFF", save_all=True, append_images=[PHOTO]), "several pages"),
        (saved(PHOTO.convert("F"), "TIFF"), "which value is white"),
        (saved(PHOTO)[:500], "cannot be decoded"),
        ({"image": 3}, "BASE64"),
        (claiming(10_000, 10_000), "64,000,000"),
        (claiming(60_000, 60_000), "64,000,000"),
        (claiming(1, 50_000), "100:1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_reason(pixels, body, message):
    with pytest.raises(BadRequest, match=message):
        pixels(body)


@pytest.mark.parametrize(
    ("names", "labels"),
    [('["a", "b", "c"]', "abc"), ('{"1": "a", "2": "b", "3": "c"}', "abc"), ('["a"]', "012")],
)
def test_index_to_name_is_used_where_it_fits(assemble, module, pixels, names, labels):
    _, model = assemble(module, files={"index_to_name.json": names}, top_k=2, **TASK)
    scores, indexes = module(pixels(saved(PHOTO))[None])[0].softmax(0).topk(2)
    wanted = [{"label": labels[i], "score": s} for s, i in zip(scores.tolist(), indexes, strict=True)]
    assert model.predict([saved(PHOTO)]) == [wanted]


def test_the_wrong_number_of_labels_fails_warm_up(assemble, module):
    task, model = assemble(module, labels=["a", "b"], **TASK)
    with pytest.raises(LoadError, match="2 labels, but the model scores 3"):
        task.warm_up(model)


class Fixed(nn.Module):
    def forward(self, image):
        return image.reshape(1, -1)[:, :3]


@pytest.mark.parametrize(("fixed", "batch", "calls"), [(False, None, 1), (False, False, 3), (True, None, 3)])
def test_images_share_a_call_only_where_that_is_valid(assemble, counted, module, fixed, batch, calls):
    module = counted(torch.jit.trace(Fixed(), torch.ones(1, 3, 28, 28)) if fixed else module)
    task, model = assemble(module, batch=batch, **TASK)
    assert task.warm_up(model)
    module.shapes.clear()
    assert len(model.predict([saved(PHOTO)] * 3)) == 3
    assert len(module.shapes) == calls
