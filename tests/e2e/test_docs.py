"""Runs the manual. Each page is one session in one folder, from top to bottom.

A block with a `title` is saved as that file. A `python` block is run. In a `console` block, each `$` line is
run, and must print the lines under it, where `...` stands for any text. Any other `yaml` block with `models`
must be a valid config. `loadbay serve ... &` lasts until the page ends, and stands for port 8080.
`sh` blocks need what a test does not have, or are run by a test of their own.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from loadbay.cli.ports import Ports
from tests.support.configs import read_config
from tests.support.own_server import serve_own

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("contributing/*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


class Session:
    def __init__(self, folder):
        self.folder, self.ports = folder, Ports().available()
        self._servers, self._has_deployment = ExitStack(), False
        (folder / "tmp").mkdir()
        (folder / "model_store").mkdir()
        (folder / "handlers").symlink_to(ROOT / "handlers")
        (folder / "configs").mkdir()
        shipped = (ROOT / "configs/config.properties").read_text()
        moved = "".join(f"{key}={value}\n" for key, value in self.ports.properties().items())
        (folder / "configs/config.properties").write_text(f"{shipped}\n{moved}")
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "LOADBAY_STATE_DIR": str(folder / "tmp/state"),
            "COLUMNS": "200",
            **dict.fromkeys(["TMPDIR", "TEMP"], str(folder / "tmp")),
        }

    def run(self, *command):
        # To a file, since `torchserve --start` leaves the JVM holding its output.
        with (self.folder / "tmp/output").open("w+") as output:
            done = subprocess.run(
                command, cwd=self.folder, env=self.env, stdout=output, stderr=output, timeout=120
            )
            output.seek(0)
            printed = output.read()
        (self.folder / "tmp/output").unlink()
        return done.returncode, printed

    def console(self, block):
        for command, expected in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            if command.startswith("loadbay serve ") and command.endswith(" &"):
                self._serve(shlex.split(command)[2:-1])
                continue
            self._has_deployment |= command.startswith("loadbay serve --start")
            moved = re.sub(r":808([01])\b", lambda port: f":{self.ports[int(port[1])]}", command)
            status, printed = self.run("bash", "-c", moved)
            assert status == 0 or expected, f"{command}\n{printed}"
            pattern = ".*".join(re.escape("".join(part.split())) for part in expected.split("..."))
            assert re.search(pattern, "".join(printed.split())), f"{command}\n{printed}"

    def _serve(self, words):
        path, *flags = (self.folder / word if (self.folder / word).exists() else word for word in words)
        server = self._servers.enter_context(serve_own(path, self.folder / "tmp", *flags, wait=False))
        self.ports = Ports(urlsplit(server.inference).port, urlsplit(server.management).port)

    def stop_server(self):
        self._servers.close()
        if self._has_deployment:
            self.run("loadbay", "serve", "--stop")
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            jvm = psutil.Process(int((self.folder / "tmp/.model_server.pid").read_text()))
            for process in [*jvm.children(recursive=True), jvm]:
                process.kill()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_page_works_as_written(page, tmp_path):
    session = Session(tmp_path)
    try:
        for language, title, block in BLOCK.findall(page.read_text()):
            if title:
                (tmp_path / title).parent.mkdir(exist_ok=True)
                (tmp_path / title).write_text(block)
            elif language == "python":
                (tmp_path / "example.py").write_text(block)
                status, printed = session.run(sys.executable, "example.py")
                assert status == 0, printed
            elif language == "console":
                session.console(block)
            elif language == "yaml" and re.search("^models:", block, re.MULTILINE):
                (tmp_path / "tmp/example.yaml").write_text(block)
                assert read_config(tmp_path / "tmp", "example.yaml", lambda folder: {}).failures == ()
    finally:
        session.stop_server()


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
