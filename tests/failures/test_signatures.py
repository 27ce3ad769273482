"""reports.jsonl quotes public reports, each with its source. Its kinds, and the words that a hint must
hold, are model-labelled.
"""

import io
import json
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.checks.explain import explain_log
from loadbay.failures import Kind, diagnose, recognise
from loadbay.failures.signatures import SIGNATURES

HERE = Path(__file__).parent
REPORTS = [json.loads(line) for line in (HERE / "reports.jsonl").read_text().splitlines()]
RAISED = [report for report in REPORTS if report["kind"] != "none" and "Traceback (" not in report["message"]]
OOM = (
    "{} out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 16.00 GiB of which "
    "512.00 MiB is free. Of the allocated memory 10.00 GiB is allocated by PyTorch, and {} is reserved by "
    "PyTorch but unallocated. If it is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
)


@pytest.mark.parametrize("width", [10_000, 40])
@pytest.mark.parametrize("report", RAISED, ids=lambda report: report["source"][-40:])
def test_public_report_is_named_with_its_numbers_however_it_is_wrapped(report, width):
    message = textwrap.fill(report["message"], width, break_long_words=False, break_on_hyphens=False)
    [failure] = diagnose(type(report["exception"] or "Error", (Exception,), {})(message), report["stderr"])
    assert failure.kind == report["kind"]
    assert report.get("details", {}).items() <= failure.details.items()


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report["source"][-40:])
def test_public_report_is_one_failure_in_a_log(report):
    text = ": ".join(filter(None, [report["exception"], report["message"]]))
    found = explain_log(io.StringIO(f"{report['stderr']}\n{text}"))
    assert [failure.kind for failure in found] == ([] if report["kind"] == "none" else [report["kind"]])
    for words in report.get("hint", []):
        assert words in found[0].hint


@pytest.mark.parametrize("row", SIGNATURES, ids=lambda row: row.lines[0])
def test_no_phrase_is_hidden_by_a_row_of_another_kind(row):
    for phrase in row.lines:
        text = re.sub(r"\{\w+_bytes\}", "7", phrase).replace("*", "some thing").rstrip("$ ")
        text = re.sub(r"[{}]", "", text)
        assert recognise(text).kind is row.kind, phrase


@pytest.mark.parametrize("runtime", ["CUDA", "HIP", "NPU"])
def test_fragmented_pool_is_told_from_a_full_device(runtime):
    fragmented, full = recognise(OOM.format(runtime, "5.00 GiB")), recognise(OOM.format(runtime, "20.00 MiB"))
    assert (fragmented.details["fragmented"], full.details["fragmented"]) == (True, False)
    assert fragmented.details["reserved_bytes"] == 15 << 30
    assert f"PYTORCH_{runtime}_ALLOC_CONF" in fragmented.hint
    assert "ALLOC_CONF" not in full.hint


def test_mindspore_hint_names_its_own_setting():
    text = "Memory not enough: current free memory size[5] is smaller than required size[7]"
    assert "mempool_block_size" in recognise(text).hint


@given(st.integers(1, 999), st.sampled_from(list(enumerate(["bytes", "KiB", "MB", "GiB"]))))
def test_sizes_become_bytes(count, unit):
    failure = recognise(f"CUDA out of memory. Tried to allocate {count}.00 {unit[1]}")
    assert failure.details["requested_bytes"] == count * 1024 ** unit[0]


@pytest.mark.parametrize("name", ["_bz2", "a.b_c", "X"])
def test_missing_module_keeps_its_exact_name(name):
    assert recognise(f"No module named '{name}'").details == {"module": name}


def test_each_kind_has_a_section_in_the_docs():
    page = (HERE.parents[1] / "docs/failures.md").read_text()
    assert re.findall(r"^### (\w+)$", page, re.MULTILINE) == [kind.value for kind in Kind]
