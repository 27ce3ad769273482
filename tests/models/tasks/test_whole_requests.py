"""A tensor or image request is read whole: nothing in it is dropped, rounded or misread."""

import json
from base64 import b64encode

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from loadbay import BadRequest, Model, Request
from tests.models.tasks.test_image import KINDS, PHOTO, TASK, saved
from tests.models.tasks.test_tensor import ask, oip
from tests.support.unknown_fields import NAMES, VALUES, is_bookkeeping

PNG = saved(PHOTO)
BASE64 = b64encode(PNG).decode()


@pytest.fixture(scope="module")
def echo(assemble):
    return assemble(torch.jit.script(torch.nn.Identity()))


@pytest.fixture(scope="module")
def layers():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 28 * 28, 3))


@pytest.fixture(scope="module")
def classifier(assemble, layers):
    task, model = assemble(layers, **TASK)
    assert task.warm_up(model)
    return task, model


@pytest.mark.parametrize("number", [123456789, -(2**24) - 1, 2**63 - 1])
def test_an_integer_that_float32_would_round_is_refused_where_no_type_is_named(assemble, echo, number):
    with pytest.raises(BadRequest, match=f"{number} would become"):
        ask(echo, [[1, number]])
    joins, _ = assemble(echo[1].module, batch=True)
    assert joins.join([Request([[1]]), Request([[number]])]) is None
    typed = assemble(echo[1].module, warmup={"shape": [1], "dtype": "int64"})
    assert json.loads(ask(typed, [number])) == [number]


def test_numbers_that_float32_holds_as_well_as_it_can_are_read(echo):
    sent = [2**24, 2**40, 0.1, 3e38]
    np.testing.assert_array_equal(np.float32(json.loads(ask(echo, sent))), np.float32(sent))


@pytest.mark.parametrize("number", [b"9007199254740993.0", b"-9223372036854775809"])
def test_an_integer_that_json_has_rounded_is_refused(assemble, echo, number):
    with pytest.raises(BadRequest, match="not exact"):
        ask(assemble(echo[1].module, warmup={"shape": [1], "dtype": "int64"}), b"[%b]" % number)


@pytest.mark.parametrize("keys", [{}, {"warmup": {"shape": [1, 1]}}])
def test_a_module_of_doubles_gets_every_digit(assemble, keys):
    module = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.ones_(module.weight)
    served = task, model = assemble(module, **keys)
    task.adapt_to(module)
    task.warm_up(model)
    assert json.loads(ask(served, [[123456789], [0.1]])) == [[123456789], [0.1]]


def test_a_number_beside_the_output_tensors_keeps_its_digits(assemble):
    outputs = json.loads(ask(assemble(lambda x: (x, 123456789.0)), oip()))["outputs"]
    assert (outputs[1]["datatype"], outputs[1]["data"]) == ("FP64", [123456789])


def extras(name, value):
    """Valid requests with one more field, in each place where one can go."""
    extra = {name: value}
    yield "tensor", {**extra, **oip()}
    yield "tensor", {"inputs": [extra | oip()["inputs"][0]]}
    yield "tensor", oip(parameters=extra)
    yield "tensor", {**oip(), "parameters": extra}
    yield "tensor", {**oip(), "outputs": [{**extra, "name": "output_0"}]}
    yield "tensor", {**oip(), "outputs": [{"name": "output_0", "parameters": extra}]}
    yield "tensor", {"x": [1], **extra}
    yield "tensor", Request(b"[1]", files={"data": b"[1]", name: json.dumps(value).encode()})
    yield "image", {"image": BASE64, **extra}
    yield "image", {"inputs": {"image": BASE64, **extra}}
    yield "image", {"inputs": BASE64, "parameters": extra}
    yield "image", Request(PNG, files={"data": PNG, name: json.dumps(value).encode()})


@settings(max_examples=40, deadline=None, derandomize=True)
@given(NAMES, VALUES)
def test_an_unknown_field_is_refused_unless_it_is_bookkeeping(echo, classifier, name, value):
    for kind, body in extras(name, value):
        try:
            (echo if kind == "tensor" else classifier)[1].predict([body])
        except BadRequest:
            continue
        assert is_bookkeeping(name), body


def test_what_the_protocols_clients_add_is_accepted(echo):
    body = {"id": "1", "model_name": "zoo", **oip(parameters={"content_type": "np"})}
    assert json.loads(ask(echo, body))["outputs"][0]["data"] == [1, 2, 3, 4]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.text(), st.sampled_from(["utf-16le", '"UTF-16"', "utf-32be", "gb18030", "utf8"]))
def test_a_body_is_decoded_as_its_charset_says(text, charset):
    headers = {"Content-Type": f"application/json; Charset={charset}"}
    body = json.dumps([text], ensure_ascii=False)
    request = Request(body.encode(charset.strip('"')), headers)
    assert (request.text, request.json()) == (body, [text])


def test_latin_1_is_decoded_and_text_that_is_decoded_already_is_left_alone():
    headers = {"content-type": "text/plain; charset=iso-8859-1"}
    assert Request(b"caf\xe9", headers).text == Request("café", headers).text == "café"


@pytest.mark.parametrize("charset", ["klingon", "base64", "punycode", "unicode_escape", "utf-16le", "a\0"])
def test_a_charset_that_is_unknown_or_does_not_fit_is_refused(charset):
    with pytest.raises(BadRequest, match=r"is not known|is not UTF-16LE"):
        Request(b"[1]", {"content-type": f"application/json; charset={charset}"}).json()


def test_an_images_parameters_are_those_of_the_pipeline(classifier, layers):
    task, model = classifier
    logits = layers(task.preprocess(Request(PNG))[None])[0].sort(descending=True).values.tolist()
    parameters = {"top_k": 2, "function_to_apply": "none"}
    form = Request(PNG, files={"data": PNG, "parameters": json.dumps(parameters).encode()})
    *asked, plain = model.predict([{"inputs": BASE64, "parameters": parameters}, form, PNG])
    for answer in asked:
        assert [one["score"] for one in answer] == pytest.approx(logits[:2], abs=1e-5)
    assert sum(one["score"] for one in plain) == pytest.approx(1)


def test_parameters_that_a_class_would_lose_are_refused(assemble, layers):
    class Own(Model):
        def inference(self, inputs):
            return [self.module(one[None])[0] for one in inputs]

    task, model = assemble(layers, Own, **TASK)
    task.warm_up(model)
    with pytest.raises(BadRequest, match="class"):
        model.predict([{"inputs": BASE64, "parameters": {"top_k": 1}}])


@pytest.mark.parametrize("logit", [torch.nan, torch.inf])
def test_logits_that_are_not_numbers_are_the_models_fault(assemble, logit):
    _, model = assemble(lambda images: torch.tensor([[logit, 1.0]]), **TASK)
    with pytest.raises(Exception, match=r"NaN|not finite") as caught:
        model.predict([PNG])
    assert not isinstance(caught.value, BadRequest)


@pytest.mark.parametrize("kind", [*KINDS, "PNG", "JPEG", "AVIF"])
@pytest.mark.parametrize("pillow_is_lenient", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_a_cut_image_is_refused_whatever_pillow_is_told(classifier, monkeypatch, kind, pillow_is_lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", pillow_is_lenient)
    file = saved(PHOTO, kind)
    classifier[0].preprocess(Request(file))
    for tenths in (3, 6, 9):
        with pytest.raises(BadRequest):
            classifier[0].preprocess(Request(file[: len(file) * tenths // 10]))


def test_a_png_with_a_flipped_bit_is_refused(classifier):
    file = bytearray(saved(PHOTO, compress_level=0))
    file[-100] ^= 1
    with pytest.raises(BadRequest, match="checksum"):
        classifier[0].preprocess(Request(bytes(file)))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_the_answer_for_an_animation_says_that_it_was_cut(classifier, kind):
    task, model = classifier
    for more, header in [([Image.new("RGB", PHOTO.size)], "true"), ([], None)]:
        request = Request(saved(PHOTO, kind, save_all=True, append_images=more))
        assert task.answer(model.predict([request])[0], request).headers.get("X-Truncated") == header
