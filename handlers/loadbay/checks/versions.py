"""Checks `requires` and the known-bad combinations against package metadata."""

import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from loadbay.checks.usage import used_by
from loadbay.checks.version_rules import RULES, Rule
from loadbay.config import Config
from loadbay.failures import Failure, Kind
from loadbay.host.versions import installed

Lookup = Callable[[str], str | None]


def check_versions(config: Config) -> Iterator[Failure]:
    """Check the installed versions. A failure that names no model stops every model."""
    version_of = cache(_version)
    for package, wanted in config.settings.requires.items():
        where = config.document.where("loadbay", "requires", package)
        yield from (replace(failure, where=where) for failure in _unmet(package, wanted, version_of))
    # Versions are compared first, so that no class's source is read unless a rule might apply.
    broken = [rule for rule in RULES if _applies(rule, version_of)]
    yield from (_failure(rule, version_of) for rule in broken if not rule.uses)
    if particular := [rule for rule in broken if rule.uses]:
        shared = {"checkpoint"} if config.document.top_level("deepspeed", {}).get("checkpoint") else set()
        for spec in config.specs.values():
            used = used_by(spec) | shared
            for rule in particular:
                if used.issuperset(rule.uses.split()):
                    yield replace(_failure(rule, version_of), model=spec.name, where=spec.where())


def broken_rules(rules: Iterable[Rule], version_of: Lookup) -> Iterator[Failure]:
    return (_failure(rule, version_of) for rule in rules if _applies(rule, version_of))


def _unmet(package: str, wanted: str, version_of: Lookup) -> Iterator[Failure]:
    wanted = wanted.strip()
    if wanted == "*":
        wanted = ""
    elif wanted[:1].isdigit():
        wanted = f"=={wanted.removesuffix('.*')}.*"
    try:
        allowed = SpecifierSet(wanted)
    except InvalidSpecifier:
        yield Failure(Kind.CONFIG_INVALID, f"`{wanted}` is not a range of versions, such as `>=2.1,<3`.")
        return
    found = version_of(package) if package.strip() else None
    if found and (
        _within(found, wanted) or (_is_version(found) and allowed.contains(found, prereleases=True))
    ):
        return
    yield Failure(
        Kind.VERSION_MISMATCH if found else Kind.DEPENDENCY_MISSING,
        f"The archive requires {package}{wanted}, and {f'{found} is' if found else 'it is not'} installed.",
        hint=f"Install {package}{wanted} in the server's environment, or change `requires`.",
        details={"package": package, "required": wanted, "installed": found},
    )


def _version(package: str) -> str | None:
    return platform.python_version() if package.lower() == "python" else installed(package)


def _applies(rule: Rule, version_of: Lookup) -> bool:
    def is_affected(package: str, releases: str) -> bool:
        found = version_of(package)
        return _within(found, releases) if found else package == rule.absent

    return all(is_affected(package, releases) for package, releases in rule.versions.items())


def _within(version: str, releases: str) -> bool:
    """A vendor's build such as 2.1.0a0 counts as the release that it leads to."""
    return not releases or (_is_version(version) and Version(version).base_version in SpecifierSet(releases))


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def _failure(rule: Rule, version_of: Lookup) -> Failure:
    found = {package: version_of(package) for package in rule.versions}
    named = " and ".join(f"{name} {version}" if version else f"no {name}" for name, version in found.items())
    return Failure(
        Kind.VERSION_MISMATCH if all(found.values()) else Kind.DEPENDENCY_MISSING,
        f"With {named}, {rule.symptom}.",
        severity=rule.severity,
        hint=rule.fix,
        details={"installed": found, "source": rule.source},
    )
