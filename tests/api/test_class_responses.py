"""A class chooses its response, or streams it."""

import pytest

CLASSES = """
    from loadbay import Response
    from ts.utils.util import PredictionException

    def words(fails=False):
        yield "one "
        if fails:
            raise ValueError("halfway")
        yield "two"

    ANSWERS = {
        "created": lambda: Response({"id": 1}, 201, {"Location": "/1"}),
        "csv": lambda: Response("a,b", media_type="text/csv"),
        "words": words,
        "data": lambda: iter([{"n": 1}, torch.ones(1)]),
        "events": lambda: Response(words(), 202, media_type="text/event-stream"),
        "halfway": lambda: words(fails=True),
        "newline": lambda: Response("", headers={"X-Own": "a\\r\\nb"}),
        "status": lambda: Response("", 99),
    }

    class Chooser(Model):
        def preprocess(self, request):
            if request.text == "refuse":
                raise PredictionException("Not today.", 418)
            return request.text

        def inference(self, inputs):
            return inputs

        def postprocess(self, output):
            return ANSWERS[output]()
"""


@pytest.mark.parametrize("isolate", [False, True])
def test_each_request_of_a_batch_gets_its_own_response(archive, isolate):
    archive.classes(CLASSES)
    archive.config(f"models: {{m: {{class: 'mine:Chooser', isolate: {isolate}}}}}")
    asks = ["created", "csv", "words", "data", "events", "halfway", "newline", "status", "refuse"]
    replies = archive.client().batch(("m", ask) for ask in asks)
    assert [reply.status_code for reply in replies] == [201, 200, 200, 200, 202, 500, 500, 500, 418]
    created, csv, words, data, events, halfway, *_, refused = replies
    assert (created.json(), created.headers["Location"]) == ({"id": 1}, "/1")
    assert (csv.text, csv.headers["Content-Type"]) == ("a,b", "text/csv")
    assert (words.text, data.text) == ("one two", '{"n":1}\n[1.0]\n')
    assert (events.text, events.headers["Content-Type"]) == ("one two", "text/event-stream")
    assert "halfway" in halfway.json()["message"] and refused.json()["message"] == "Not today."
