"""An archive's requirements file as flat lists of lines, with the local files that they name."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from loadbay.files.formats.requirements import numbered_lines

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*['\"]?((?!.*://).+?)['\"]?")
_LINKS = re.compile(r"(?<!\S)(?:-f|--find-links)[\s=]*['\"]?([^\s'\"]+)['\"]?")
_PATH = re.compile(r"(?:.*file:(?://)?)?(.+?)(?:\[.*\])?\s*(?:[;#].*|\s--.*)?")
_PACKAGE_FILES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip", ".html")
_LEFT_BY_BUILDS = re.compile(r"build|__pycache__|.*\.egg-info")


@dataclass(frozen=True)
class Line:
    text: str
    is_constraint: bool

    @property
    def package(self) -> str:
        """The name that the line gives, or an empty one."""
        patterns = (r"([\w.-]+?)-\d[^/]*\.(?:whl|tar\.gz|zip)", r"#egg=([\w.-]+)")
        found = re.match(r"(\w[\w.-]*)\s*(?:[\[(<>=!~;@]|\s--|$)", self.text)
        if not found or found[1].endswith(_PACKAGE_FILES):
            found = re.search(patterns[0], self.text) or re.search(patterns[1], self.text)
        return canonicalize_name(found[1]) if found and not self.is_option else ""

    @property
    def is_option(self) -> bool:
        return self.text.startswith("-")

    @property
    def is_location(self) -> bool:
        """Whether it says where a package is, so that no index is asked."""
        return not self.is_option and bool(re.search(r"^\.|/|\.(whl|tar\.gz|zip)\b", self.text))

    def option_in(self, folder: Path) -> str:
        """The option with its whole path: pip looks for `-f` beside the file that it reads."""
        root = folder.absolute()
        return re.sub(r"-f \./(\S+)", lambda links: f"-f {(root / links[1]).as_uri()}", self.text)

    def local_files(self, folder: Path) -> list[Path]:
        files = []
        for links in _LINKS.findall(self.text):
            if not links.startswith(("http://", "https://")):
                path = folder / unquote(links.removeprefix("file://"))
                files += [file for file in (path, *path.glob("*")) if file.name.endswith(_PACKAGE_FILES)]
        if self.is_location and (named := _PATH.fullmatch(self.text)) and "://" not in named[1]:
            path = folder / unquote(named[1])
            inside = [file.relative_to(path) for file in path.rglob("*")]
            files.append(path)
            files += [path / one for one in inside if not any(map(_LEFT_BY_BUILDS.fullmatch, one.parts))]
        return sorted(filter(os.path.isfile, files))


def read_lines(
    file: Path, folder: Path, is_constraint: bool = False, above: tuple[Path, ...] = ()
) -> Iterator[Line]:
    """Follows `-r` and `-c`. Paths in the lines are relative to `folder`, where pip must run."""
    above = (*above, file.resolve())

    def moved(links: re.Match[str]) -> str:
        if "://" in links[1] or links[1].startswith(("/", "~")):
            return links[0]
        beside = file.parent / links[1]
        return f"-f ./{os.path.relpath(beside, folder) if beside.exists() else links[1]}"

    for _, written in numbered_lines(file):
        line = re.sub(r"\$\{([A-Z0-9_]+)\}", lambda name: os.environ.get(name[1]) or name[0], written)
        if include := _INCLUDE.fullmatch(line):
            if (other := file.parent / include[2]).resolve() not in above:
                yield from read_lines(other, folder, include[1] in ("-c", "--constraint"), above)
        else:
            # An editable install would point into the archive's folder, which the next load does not have.
            names_folder = re.fullmatch(r"\S+[\s=]+[\w-]+", line)
            line = re.sub(r"^(-e|--editable)[\s=]*", "./" if names_folder else "", line)
            yield Line(_LINKS.sub(moved, line), is_constraint)
