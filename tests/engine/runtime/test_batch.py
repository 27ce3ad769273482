import pytest


@pytest.fixture
def batch(archive):
    """Sends `(model, text)` pairs as one TorchServe batch."""
    archive.classes("""
        class Shout(Model):
            def preprocess(self, request):
                if request.text == "refuse":
                    raise BadRequest("Not that word.")
                return [request.text]

            def inference(self, inputs):
                words = [box.pop() for box in inputs]
                if "explode" in words:
                    raise ValueError("boom")
                if "cancel" in words:
                    raise GeneratorExit
                if "exit" in words:
                    sys.exit(1)
                return [(word, len(words)) for word in words if word != "vanish"]

            def postprocess(self, output):
                return object() if output[0] == "opaque" else [output[0].upper(), output[1]]
    """)
    archive.config("models: {a: {class: 'mine:Shout'}, b: {class: 'mine:Shout'}}")
    client = archive.client()

    def run(*pairs):
        return [(reply.status_code, reply.json()) for reply in client.batch(pairs)]

    return run


def test_mixed_batch_is_one_call_a_model_and_answered_in_order(batch):
    replies = batch(("a", "w"), ("b", "x"), ("a", "y"), ("a", "z"))
    assert [body for _, body in replies] == [["W", 3], ["X", 1], ["Y", 3], ["Z", 3]]


@pytest.mark.parametrize(
    ("word", "status", "says"),
    [
        ("refuse", 400, "Not that word."),
        ("explode", 500, "a: ValueError: boom"),
        ("exit", 500, "SystemExit"),
        ("cancel", 500, "GeneratorExit"),
        ("vanish", 500, "one output for each"),
        ("opaque", 500, "cannot be sent as JSON"),
    ],
)
def test_bad_request_fails_alone(batch, word, status, says):
    first, bad, last = batch(("a", "x"), ("a", word), ("a", "y"))
    assert (first[0], first[1][0], last[0], last[1][0]) == (200, "X", 200, "Y")
    assert bad[0] == bad[1]["code"] == status
    assert says in bad[1]["message"]


def test_module_that_returns_its_own_buffer_gives_each_request_its_own_answer(archive):
    archive.classes("""
        class Reusing(Model):
            def load(self):
                out = torch.zeros(1)
                return lambda x: out.copy_(x * 2)
    """)
    archive.config("models: {a: {class: 'mine:Reusing'}}")
    client = archive.client()
    assert [reply.json() for reply in client.batch([("a", [n]) for n in (1, 2, 3)])] == [[2], [4], [6]]


def together(archive, result, *bodies):
    archive.classes(f"class Mine(Model):\n    def inference(self, inputs): return {result}")
    archive.config("models: {a: {class: 'mine:Mine'}}")
    client = archive.client()
    replies = client.batch([("a", body) for body in bodies])
    return [reply.json() if reply.status_code == 200 else reply.status_code for reply in replies]


@pytest.mark.parametrize("result", ["torch.cat(inputs), torch.cat(inputs).argmax(-1)", "inputs[0] * 2"])
def test_result_that_is_as_long_as_the_batch_by_chance_reaches_no_other_request(archive, result):
    assert together(archive, result, [[1], [2]], [[3], [4]]) == [500, 500]


@pytest.mark.parametrize(
    "result",
    ["torch.stack(inputs) * 2", "(torch.stack(inputs) * 2).numpy()", "tuple(one.mul_(2) for one in inputs)"],
)
def test_tensor_array_or_tuple_with_a_row_for_each_input_is_shared_out(archive, result):
    assert together(archive, result, [1, 2], [3, 4]) == [[2, 4], [6, 8]]


@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"data": b"", "more": b"1"}, "is empty"),
        ({"photo": b""}, "is empty"),
        ({"a": b"1", "b": b"2"}, "`data`"),
    ],
)
def test_empty_upload_is_told_from_an_unnamed_one(archive, files, says):
    archive.scaler("double.pt")
    assert says in archive.client().post("double", files=files).json()["message"]
