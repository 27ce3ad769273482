"""Finds the package, file or device that an error's text names, so that its hint can name it too."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_REACH = 400
_PATH_START = r"(?<![\w./\\~:@+-])(?:[A-Z]:)?"
_PATH = r"[\w./\\~@+-]{0,300}"
_SUFFIXES = (
    "pt2?|pth|bin|ckpt|safetensors|onnx|onnx_data|gguf|pkl|joblib|np[yz]|json|ya?ml|txt|model|pbtxt|plan|engine"
    "|mar|war|zip|tar|gz|cfg|properties|xml"
)
_INSTALLED = re.compile(r"-packages[/\\]([A-Za-z]\w{0,60})")
# The names that pip knows, where they differ from the module's.
_DISTRIBUTIONS = {
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "yaml": "PyYAML",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "pkg_resources": "setuptools",
    "distutils": "setuptools",
    "google": "protobuf",
    "pynvml": "nvidia-ml-py",
    "ts": "torchserve",
    "clip": "openai-clip",
    "open_clip": "open_clip_torch",
    "dotenv": "python-dotenv",
    "bs4": "beautifulsoup4",
}


@dataclass(frozen=True)
class Subject:
    """What a hint says if the text gives no name, and the patterns that give one, the surest first."""

    unnamed: str
    patterns: tuple[str, ...] = ()


SUBJECTS = {
    "package": Subject(
        "the package",
        (
            r"(?:from|[Mm]odule|named) ['‘](\w{1,60})",  # noqa: RUF001
            r"pip3? install (?:-{1,2}\w{1,20} ){0,2}['\"]?([A-Za-z][\w-]{0,60})",
            r"(?:found for|environment:|the package) ([\w-]{1,60})",
            r"requires (?:the (?:latest version of )?|`)([\w-]{1,60})",
            r"\b([A-Za-z][\w-]{0,60}) ?[<>=]=? ?\d{1,4}\.\d",
            _INSTALLED.pattern,
            r"(?:Failed to|Could not|Unable to) import (\w{1,60})",
            r"\b(\w{1,60}) (?:is not installed|is required|needs to be installed)",
        ),
    ),
    "file": Subject(
        "the file",
        (
            r"(?:directory|denied|system|device|specified): b?'([^']{1,300})'",
            r"(?:file path:|provided filename|found at:|config file at) '?([^\s']{1,300})",
            rf"({_PATH_START}(?!(?:data|constants)\.pkl){_PATH}\w\.(?:{_SUFFIXES}))(?![\w(/]|\.\w)",
        ),
    ),
    "path": Subject(
        "the path",
        (
            r"(?:in directory|not found:|directory:|path or url|from|for|name') ?:? '?((?:[A-Z]:|\.{0,2})[/\\][^\s']{0,300}\w)",  # noqa: E501
            r"(?<!\S)(\S{1,300}) does not appear to have",
            r"(?:load \w{1,20} for|base path) '?([^\s']{1,300})",
            r"'([^\s']{0,150}[/\\][^\s']{0,150})'",
            r"Exception: (/\S{1,300})",
        ),
    ),
    "shared_library": Subject(
        "the library", (r"(?<![\w.+-])([\w.+-]{1,120}\.(?:so(?:\.\d{1,4}){0,3}|dll|dylib|pyd))\b",)
    ),
    "device": Subject(
        "the device",
        (r"\b((?:cuda|npu|xpu):\d{1,3})", r"\b([GNX]PU \d{1,3})\b", r"\b((?:CUDA )?device \d{1,3})\b"),
    ),
    "setting": Subject(
        "the setting",
        (
            r"validation errors? for \w{1,80} (?!Value error)([\w.]{1,80})",
            r"(?:argument|option:?|Variable) '?([\w.-]{1,80})",
            r"`([\w.-]{1,80})[`=]",
            r"\b([a-z]{1,20}(?:_[a-z]{1,20}){1,4})\b(?![./])",
        ),
    ),
    "repository": Subject(
        "the model",
        (
            r"huggingface\.co/(?:api/models/)?(?!docs/|settings/|models\b)([\w.-]{1,96}/[\w.-]{0,95}\w)",
            r"(?<!\S)(\S{1,300}) is not a local folder",
        ),
    ),
    "host": Subject(
        "the server", (r"host='([\w.-]{1,200})'", r"https?://([\w.-]{1,200})(?![\w.-]{0,9}[:@])")
    ),
    "port": Subject("the port", (r"(?:\b[Pp]ort:? |[\d\]]:|', )(\d{4,5})\b",)),
    "key": Subject(
        "the first key", (r'(?:state_dict: "|mismatch for |named "|\) in "|weight )([\w.]{1,200})',)
    ),
    "name": Subject(
        "the name", (r"(?:import name|attribute|argument|model type|architecture:) ['`](\w{1,99})",)
    ),
    "value": Subject("the value", (r'input string: "([^"]{1,80})"',)),
    "caller": Subject("the code that uses it"),
}


class Names(dict[str, str]):
    """Fills a signature's `{placeholders}`: from what its phrase captured, or else from the text nearby.

    `frame` is where the error was raised. Its path names the package, if that is an installed one.
    """

    def __init__(self, found: re.Match[str], details: Mapping[str, Any], frame: str) -> None:
        super().__init__({key: f"`{value}`" for key, value in details.items()})
        start = max(found.start() - _REACH, 0)
        self._text, self._centre = found.string[start : found.end() + _REACH], found.end() - start
        installed = _INSTALLED.search(frame)
        self._raised_in = installed[1] if installed else None

    def __missing__(self, key: str) -> str:
        name = self._named(key)
        if key == "package" and (package := name or self._raised_in):
            name = _DISTRIBUTIONS.get(package, package)
        elif key == "caller" and self._named("package") not in (None, self._raised_in):
            name = self._raised_in
        return f"`{name}`" if name else SUBJECTS[key].unnamed

    def _named(self, key: str) -> str | None:
        for pattern in SUBJECTS[key].patterns:
            if mentions := list(re.finditer(pattern, self._text)):
                return min(mentions, key=lambda mention: abs(mention.start(1) - self._centre))[1]
        return None
