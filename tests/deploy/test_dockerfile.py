"""What can be told of the image without building it."""

import re
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.dockerfile import PINS, ROOT, stages


@pytest.mark.parametrize("stage", ["server", "llm", "standalone", "standalone-llm"])
def test_what_runs_is_not_root_and_starts_from_a_pinned_image(stage):
    assert stages()[stage][-1] == ("USER", "10001:10001")
    assert re.match(r"python:\d+\.\d+\.\d+-", stages()[stage][0][1])


def test_only_torchserves_targets_have_java_and_one_of_them_is_the_default():
    with_java = {name for name, stage in stages().items() if any("jre" in text for _, text in stage)}
    assert with_java == {"with-java", "server", "llm"}
    assert "jre" not in (ROOT / "deploy/image/install-system").read_text()
    assert list(stages())[-1] == "server"


def test_the_build_context_holds_all_that_is_copied():
    sent = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    copies = [text for stage in stages().values() for name, text in stage if name == "COPY"]
    copied = {word for text in copies if "--from" not in text for word in text.split()[:-1] if word[0] != "-"}
    assert {path for path in copied if not any(map(Path(path).is_relative_to, sent))} == set()


def test_the_pins_satisfy_setup_py_and_the_constraints():
    with patch("setuptools.setup") as setup, patch("setuptools.find_packages"):
        runpy.run_path(str(ROOT / "setup.py"))
    declared = setup.call_args.kwargs
    extras = re.search(r"\[(.+)\]", (ROOT / "deploy/image/install-loadbay").read_text())[1].split(",")
    assert set(extras) == declared["extras_require"].keys() - {"bench", "demo", "test"}
    of_extras = [line for extra in extras for line in declared["extras_require"][extra]]
    needed = list(map(Requirement, declared["install_requires"] + of_extras))
    assert {canonicalize_name(one.name) for one in needed} - PINS.keys() == set()

    constraints = map(
        Requirement, re.findall(r"^\w\S*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    )
    for one in [*needed, *constraints]:
        pin = PINS.get(canonicalize_name(one.name))
        assert pin is None or pin in one.specifier, f"deploy/image/pins.txt has {pin}, against {one}."
