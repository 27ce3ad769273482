import subprocess
import sys


def test_a_message_that_does_not_format_raises_nothing_in_its_caller():
    code = (
        "import logging; from loadbay.host.telemetry.tags import tag_lines; tag_lines(1);"
        "logging.warning('%d tokens a second', float('inf')); logging.warning('still here')"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.endswith("[rank1]: still here\n")
