import random
import string
import subprocess
import sys

import pytest

from loadbay.checks.explain.line_prefixes import Source, split
from loadbay.host.telemetry.tags import RequestTag, tag_for


def test_a_message_that_does_not_format_raises_nothing_in_its_caller():
    code = (
        "import logging; from loadbay.host.telemetry.tags import tag_lines; tag_lines(1);"
        "logging.warning('%d tokens a second', float('inf')); logging.warning('still here')"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.endswith("[rank1]: still here\n")


@pytest.mark.parametrize("model", [None, "a.b-c"])
@pytest.mark.parametrize("rank", [None, 3])
def test_explain_reads_through_the_tag_of_any_ids(model, rank):
    draw = random.Random(0)
    for _ in range(100):
        ids = ["".join(draw.choices(string.printable[:95], k=128)) for _ in range(draw.randint(1, 12))]
        tag = tag_for(model, list(map(RequestTag, ids)), rank)
        line = split(f"INFO worker-0 {tag}  text", Source())
        assert (line.source, line.text) == (Source(rank=rank or 0, model=model, in_request=True), "  text")
