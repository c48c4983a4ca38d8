"""The settings of our own repositories. Of the user's, only those listed here have any effect.

Our store holds files as they are on disk. Whatever git would convert on the way in or out (line
endings, LFS, encryption, any other filter) is turned off, so a conversion can neither fail nor lose
anything. The repository that a job sees does convert, so that its git commands work as in the
workspace. We never read a job's changes through it.
"""

import re
from collections.abc import Mapping
from pathlib import Path

# These describe the file system, and say which files count and how they merge.
_SHARED = re.compile(
    r"core\.(symlinks|ignorecase|precomposeunicode|excludesfile|attributesfile)"
    r"|merge\.(?!renormalize$).+"
)
_FOR_JOBS = re.compile(r"core\.(autocrlf|eol|filemode)|(filter|user)\..+|diff\..+\.textconv")
_FILTER = re.compile(r"filter\.(.+)\.(?:clean|process)")
_PROMISOR = re.compile(r"remote\..+\.promisor|extensions\.partialclone")

# For `info/attributes`, which outranks every `.gitattributes`.
NO_CONVERSIONS = b"\n* -text -filter -ident !working-tree-encoding\n"
# The user's global and system settings, and those in the environment, are not read.
NO_OTHER_SETTINGS = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_PARAMETERS": "",
}


class UserSettings:
    def __init__(self, listed: list[str]) -> None:
        """`listed` is what `git config -z --list` prints."""
        entries = (entry.partition("\n") for entry in listed)
        self._values = {name: value if has_value else "true" for name, has_value, value in entries}

    @property
    def shared(self) -> dict[str, str]:
        return {name: value for name, value in self._values.items() if _SHARED.fullmatch(name)}

    @property
    def filters(self) -> set[str]:
        return {found[1] for name in self._values if (found := _FILTER.fullmatch(name))}

    def for_jobs(self, root: Path, lfs_directory: Path) -> dict[str, str]:
        own = {name: value for name, value in self._values.items() if _FOR_JOBS.fullmatch(name)}
        storage = lfs_directory.parent / self._values.get("lfs.storage", lfs_directory.name)
        return {**own, "lfs.storage": str(storage), **self._for_lazy_fetches(root)}

    def _for_lazy_fetches(self, root: Path) -> dict[str, str]:
        """Lets a checkout of a partial clone get old files, for `git blame` and `git log -p`.

        It asks the user's repository, which fetches them. So the checkout has no credentials.
        """
        if not any(map(_PROMISOR.fullmatch, self._values)):
            return {}
        allowed = "-c uploadpack.allowFilter=true -c uploadpack.allowAnySHA1InWant=true"
        return {
            "remote.workspace.url": str(root),
            "remote.workspace.pushurl": "/dev/null",
            "remote.workspace.promisor": "true",
            "remote.workspace.uploadpack": f"GIT_NO_LAZY_FETCH=0 git {allowed} upload-pack",
        }


def as_config(settings: Mapping[str, str]) -> str:
    def quoted(text: str) -> str:
        return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))

    lines = []
    for name, value in settings.items():
        section, _, rest = name.partition(".")
        subsection, _, key = rest.rpartition(".")
        heading = f"{section} {quoted(subsection)}" if subsection else section
        lines.append(f"[{heading}]\n\t{key} = {quoted(value)}\n")
    return "".join(lines)
