"""Turns an entry with remote files into one that names their copies in the cache."""

import hashlib
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.config.urls import shown, without_password
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.downloads.cache import ON_HUB, DownloadCache
from loadbay.files.downloads.remote_file import RemoteFile, download, last_name
from loadbay.files.file_id import file_id
from loadbay.models.entry_sources import BesideConfig, Source, sources_of
from loadbay.models.specs import read_entry

log = logging.getLogger("loadbay")

OnProgress = Callable[[Mapping[str, int]], None]

_PROGRESS_SECONDS = 0.25
_RESERVE_STEP = 64 << 20


@dataclass(frozen=True)
class _Step:
    """One folder of the cache: a source's own files, or those of the step before and what they name."""

    key: str
    files: list[RemoteFile]
    """To be downloaded, unless the cache has the folder."""
    earlier: Path | None = None


_HUB_STEP = _Step(ON_HUB, [])
"""The only step of a name that is the hub's. Its backend downloads it."""


class Downloads:
    def __init__(self, cache_size: int) -> None:
        self._cache = DownloadCache(cache_size)
        self._tried: dict[str, dict[str, _Step | None]] = {}
        """By model and source, the step that its last load came to, or None if it could not be listed."""
        self._worker_id = secrets.token_hex()

    @property
    def has_fetched(self) -> bool:
        return bool(self._tried)

    def local_copy(
        self,
        spec: ModelSpec,
        held: ExitStack,
        on_progress: OnProgress = lambda _: None,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> ModelSpec:
        """Raises `LoadError`. The copies stay in the cache until `held` closes."""
        progress = _Progress(spec, on_progress, is_wanted)
        return _with_copies(spec, partial(self._fetch, progress=progress, held=held))

    def cached_copy(self, spec: ModelSpec) -> ModelSpec | None:
        """Downloads nothing, and gives None unless the cache has it all. Raises `LoadError`."""
        steps = {source.key: self._last_step(source) for source in sources_of(spec)}
        folders = {key: self._cache.folder_of(step.key) for key, step in steps.items() if step != _HUB_STEP}
        if not all(folder.is_dir() for folder in folders.values()):
            return None
        return _with_copies(spec, lambda source: folders.get(source.key))

    def note_loaded(self, copy: ModelSpec) -> None:
        """Record that this copy has loaded, so that a later failure can fall back on its files."""
        for source in sources_of(copy.source):
            if isinstance(source, BesideConfig):
                key = copy.folder.name
            elif getattr(copy, source.key) != getattr(copy.source, source.key):
                key = Path(getattr(copy, source.key)).parent.name
            else:
                key = ON_HUB
            self._cache.set_last_good(_id_of(source), key)

    def last_good_copy(self, spec: ModelSpec, held: ExitStack) -> ModelSpec | None:
        """The entry with the cached files that last loaded. None if they are gone, or were just tried."""
        folders, is_untried = {}, False
        for source in sources_of(spec):
            id_ = _id_of(source)
            if not (key := self._cache.last_good(id_)):
                return None
            if key != ON_HUB:
                if not self._cache.keep_if_there(key, held):
                    return None
                folders[source.key] = self._cache.folder_of(key)
            step = self._tried.get(spec.name, {}).get(id_)
            is_untried = is_untried or not step or step.key != key
        return _with_copies(spec, lambda source: folders.get(source.key)) if is_untried else None

    def has_changed(self, spec: ModelSpec) -> bool:
        """Whether a remote file is not as the model's last load found it."""
        tried = self._tried.get(spec.name, {})
        for source in sources_of(spec):
            id_ = _id_of(source)
            if id_ not in tried:
                continue
            with suppress(LoadError):
                now = self._last_step(source)
                if now != tried[id_]:
                    tried[id_] = now
                    return True
        return False

    def forget(self, name: str) -> None:
        self._tried.pop(name, None)

    def _steps(self, source: Source) -> Iterator[_Step]:
        """Only a downloaded file can name the next ones, so the last step is the first uncached one."""
        try:
            step: _Step | None = self._first_step(source)
            while step:
                yield step
                folder = self._cache.folder_of(step.key)
                named = source.companions(folder) if folder.is_dir() else []
                more = [file for file in named if not (folder / file.name).exists()]
                step = _Step(self._key(source, step.key, more), more, folder) if more else None
        except LoadError as error:
            where = source.spec.where(source.key)
            raise LoadError(*(replace(failure, where=where) for failure in error.failures)) from None

    def _first_step(self, source: Source) -> _Step:
        id_ = _id_of(source)
        if source.digest and self._cache.folder_of(id_).is_dir():
            return _Step(id_, [])  # A digest says what the content is, so the server need not be asked.
        # A name that has ever been the repository's does not move to the hub.
        was_here = self._cache.last_good(id_) not in (None, ON_HUB)
        files = source.files() if was_here else source.files_unless_on_hub()
        if files is None:
            return _HUB_STEP
        return _Step(id_ if source.digest else self._key(source, id_, files), files)

    def _last_step(self, source: Source) -> _Step:
        return list(self._steps(source))[-1]

    def _key(self, source: Source, base: str, files: list[RemoteFile]) -> str:
        """A file without a version may have changed at any time, so no other worker or entry may use it."""
        unknown = (self._worker_id, source.spec.entry)
        return _hashed(base, [(file.name, file.size, file.version or unknown) for file in files])

    def _fetch(self, source: Source, progress: "_Progress", held: ExitStack) -> Path | None:
        tried, id_, folder = self._tried.setdefault(source.spec.name, {}), _id_of(source), None
        tried[id_] = None
        try:
            for step in self._steps(source):
                tried[id_] = step
                if step == _HUB_STEP:
                    return None
                fill = partial(self._fill, source, step, progress)
                folder = self._cache.get(step.key, fill, partial(progress.add, 0), held)
                if source.digest and not step.earlier:
                    tried[id_] = _Step(step.key, [])  # as it will be found from now on
        except OSError as error:
            kind = Kind.PERMISSION_DENIED if isinstance(error, PermissionError) else Kind.DISK_FULL
            message = f"The cache for downloads cannot be written: {error.strerror}."
            hint = "Set LOADBAY_CACHE_DIR to a folder that the server's user may write."
            raise LoadError(Failure(kind, message, hint=hint, retryable=True)) from None
        if folder and not self._cache.last_good(id_):
            self._cache.set_last_good(id_, folder.name)
        return folder

    def _fill(
        self, source: Source, step: _Step, progress: "_Progress", folder: Path, reserve: Callable[[int], None]
    ) -> None:
        room = _Reservation(reserve, self._cache.limit)
        is_pinned = source.digest and not step.earlier
        if step.earlier:
            room.use(sum(file.stat().st_size for file in step.earlier.rglob("*") if file.is_file()))
            shutil.copytree(step.earlier, folder, dirs_exist_ok=True)
        # A pinned file may have left the cache since it was found there.
        _download(step.files or (source.files() if is_pinned else []), folder, room, progress)
        if is_pinned:
            _verify(source, folder / last_name(source.url))
        elif not all(file.version for file in step.files):
            url = shown(source.url)
            log.warning("loadbay: %s has no ETag or date, so a change may go unseen. Set `sha256`.", url)


def with_urls(failure: Failure, copy: ModelSpec) -> Failure:
    """The failure of a copy, with its files named as the config names them."""
    message = failure.message
    for key, url in copy.source.urls.items():
        if getattr(copy, key) != getattr(copy.source, key):
            message = message.replace(getattr(copy, key), shown(url))
    return replace(failure, message=message)


class _Reservation:
    """Reserves what is announced beforehand, and more in steps where a server announces no size."""

    def __init__(self, reserve: Callable[[int], None], limit: int) -> None:
        self._reserve, self._limit, self._reserved, self._used = reserve, limit, 0, 0

    def expect(self, size: int) -> None:
        self._reserve(self._used + size)
        self._reserved = self._used + size

    def use(self, size: int) -> None:
        self._used += size
        if self._used > self._reserved:
            self.expect(max(0, min(self._used, _RESERVE_STEP, self._limit - self._used)))


class _Progress:
    """Reports one model's downloads, and stops them at its `load_timeout` or when they are not wanted."""

    def __init__(self, spec: ModelSpec, on_progress: OnProgress, is_wanted: Callable[[], bool]) -> None:
        self._spec, self._on_progress, self._is_wanted = spec, on_progress, is_wanted
        self._began = self._shown = time.monotonic()
        self.expected = self._done = 0

    def add(self, size: int) -> None:
        self._done += size
        now = time.monotonic()
        if now > self._began + self._spec.load_timeout or not self._is_wanted():
            message = f"Its download did not end within its `load_timeout` of {self._spec.load_timeout:g} s."
            hint = "Raise `load_timeout`, or keep the files nearer to this host."
            raise LoadError(Failure(Kind.DOWNLOAD_FAILED, message, hint=hint, retryable=True))
        if now > self._shown + _PROGRESS_SECONDS:
            self._shown = now
            self._on_progress({"bytes_downloaded": self._done, "bytes": max(self._done, self.expected)})


def _download(files: list[RemoteFile], folder: Path, room: _Reservation, progress: _Progress) -> None:
    def on_bytes(size: int) -> None:
        room.use(size)
        progress.add(size)

    announced = sum(file.size or 0 for file in files)
    room.expect(announced)
    progress.expected += announced
    for file in files:
        download(file, folder / file.name, on_bytes)


def _verify(source: Source, file: Path) -> None:
    where = source.spec.where("sha256")
    if not file.is_file():
        message = f"`sha256` is the digest of one file, and {shown(source.url)} is a folder."
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=where))
    if (found := file_id(file).sha256) != source.digest:
        message = f"{shown(source.url)} has the digest {found}, not the one that `sha256` gives."
        hint = "Upload the file again or, if it was meant to change, update `sha256`."
        details = {"expected": source.digest, "found": found}
        raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, message, hint=hint, where=where, details=details))


def _with_copies(spec: ModelSpec, folder_of: Callable[[Source], Path | None]) -> ModelSpec:
    copies, document = {}, replace(spec.document, url=None)
    for source in sources_of(spec):
        folder = folder_of(source)
        if folder and isinstance(source, BesideConfig):
            document = replace(document, path=folder / document.path.name)
        elif folder:
            copies[source.key] = str(folder / last_name(source.url))
    return read_entry(spec, copies, document)


def _id_of(source: Source) -> str:
    """A source's id, whatever its files' versions. The URL's query counts, since it may choose the file."""
    url = without_password(source.url.partition("?")[0] if source.digest else source.url)
    return _hashed(url, source.digest, isinstance(source, BesideConfig) and source.spec.entry)


def _hashed(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]
