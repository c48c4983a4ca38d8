"""A repository of our own, which borrows the user's objects and takes all the new ones.

The store holds files as they are on disk. Whatever git would convert on the way in or out (line
endings, LFS, encryption, any other filter) is turned off, so a conversion can neither fail nor lose
anything. The repository that a job sees does convert, so that its git commands work as in the
workspace. We never read a job's changes through it.

An "entry" is a string `MODE ID<tab>PATH`, as `git update-index --index-info` reads it.
"""

import os
import re
import shutil
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.git.commands import Git, GitOutput
from ci_parallel.system.tasks import in_thread

# These of the user's settings describe the file system, and which files count and how they merge.
_SHARED = re.compile(
    r"core\.(symlinks|ignorecase|precomposeunicode|excludesfile|attributesfile)"
    r"|merge\.(?!renormalize$).+"
)
_FOR_JOBS = re.compile(r"core\.(autocrlf|eol|filemode)|(filter|user)\..+|diff\..+\.textconv")
_FILTER = re.compile(r"filter\.(.+)\.(?:clean|process)")
_PROMISOR = re.compile(r"remote\..+\.promisor|extensions\.partialclone")

# This line goes into `info/attributes`, which outranks every `.gitattributes`.
NO_CONVERSIONS = b"\n* -text -filter -ident !working-tree-encoding\n"
# With these variables git reads no global or system settings, and none from the environment.
NO_OTHER_SETTINGS = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_PARAMETERS": "",
}

_SHARED_FILES = ("info/exclude", "info/attributes", "shallow")
# The mode of an entry that removes its path.
REMOVED = "000000"
OWN_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "ci-parallel"), ("EMAIL", "ci-parallel@localhost"))
}


class Diff(NamedTuple):
    # Relative to the top of the repository.
    paths: list[str]
    patch: bytes


class Store:
    def __init__(self, git: Git, root: Path, path: Path) -> None:
        """`root` is the top of the user's repository. Call `set_up` next."""
        self.git = git
        self.root = root
        self.path = path
        self.objects = path / "objects"
        self._env: dict[str, str | Path] = {"GIT_DIR": path, **NO_OTHER_SETTINGS}

    async def set_up(self) -> None:
        names = ("objects", "index", "MERGE_HEAD", "lfs", "git-crypt", *_SHARED_FILES)
        options = [word for name in names for word in ("--git-path", name)]
        parsed = await self.git.run(
            self.root, "rev-parse", "--show-object-format", "--path-format=absolute", *options
        )
        self._object_format, *paths = parsed.line.split("\n")
        self.user_files = dict(zip(names, map(Path, paths), strict=True))
        self.git_directory = self.user_files["index"].parent
        self.settings = UserSettings((await self.git.run(self.root, "config", "-z", "-l")).names)
        head, settings = "ref: refs/heads/none", {"core.bare": "true"}
        self._make_repository(self.path, head, self.user_files["objects"], settings)
        with (self.path / "info/attributes").open("ab") as attributes:
            attributes.write(NO_CONVERSIONS)

    def make_repository_for_jobs(self, path: Path, head: str) -> None:
        settings = self.settings.for_jobs(self.root, self.user_files["lfs"])
        self._make_repository(path, head, self.objects, settings)
        # The git-crypt filter looks for its key here.
        if self.user_files["git-crypt"].is_dir():
            (path / "git-crypt").symlink_to(self.user_files["git-crypt"])

    def _make_repository(
        self, path: Path, head: str, borrows_from: Path, own_settings: Mapping[str, str]
    ) -> None:
        """Writes a repository's files itself, since `git init` would also copy hooks."""
        for directory in ("objects/info", "refs", "info"):
            (path / directory).mkdir(parents=True)
        (path / "HEAD").write_text(f"{head}\n")
        (path / "objects/info/alternates").write_bytes(os.fsencode(borrows_from) + b"\n")
        settings = {**self.settings.shared, "core.bare": "false", "gc.auto": "0", **own_settings}
        if self._object_format != "sha1":
            settings["core.repositoryformatversion"] = "1"
            settings["extensions.objectformat"] = self._object_format
        (path / "config").write_bytes(os.fsencode(as_config(settings)))
        for name in _SHARED_FILES:
            with suppress(FileNotFoundError, NotADirectoryError):
                shutil.copyfile(self.user_files[name], path / name)

    async def run(
        self,
        *arguments: str,
        env: Mapping[str, str | Path] = {},
        stdin: str | None = None,
        accepts: Container[int] = (0,),
    ) -> GitOutput:
        return await self.git.run(
            self.path, *arguments, env={**self._env, **env}, stdin=stdin, accepts=accepts
        )

    async def commit(self, tree: str, *parents: str, message: str = "ci-parallel") -> str:
        options = [word for parent in parents for word in ("-p", parent)]
        commit = await self.run(
            "commit-tree", "--no-gpg-sign", *options, "-m", message, tree, env=OWN_IDENTITY
        )
        return commit.line

    async def keep_trees(self, trees: Sequence[str], blobs: Sequence[str] = ()) -> None:
        """Copies trees, and only the given blobs, into the user's repository, which outlasts ours.

        The trees are enough to tell which files differ between them. Git removes objects that no
        branch has after two weeks, as it does a dropped stash.
        """
        options = ("--objects", "--filter=blob:none", "--no-object-names")
        await self._keep([*(await self.run("rev-list", *options, *trees)).line.split(), *blobs])

    async def keep_change(self, before: str, after: str) -> None:
        """Keeps both trees, and both versions of each file that differs between them."""
        blobs = [entry.split()[1] for entry in await self.both_versions(before, after)]
        await self.keep_trees([before, after], blobs)

    async def _keep(self, objects: Sequence[str]) -> None:
        arguments = ("-q", "--local", "--non-empty", str(self.path / "pack"))
        packed = await self.run("pack-objects", *arguments, stdin="\n".join([*objects, ""]))
        for name in packed.line.split():
            try:
                await in_thread(partial(self._copy_pack, f"pack-{name}"))
            except OSError as error:
                message = f"cannot write to {self.user_files['objects']}: {reason(error)}"
                raise StepError(Code.GIT_ERROR, message) from None

    def _copy_pack(self, name: str) -> None:
        """Copies a pack to the user's repository. Git could not move it across file systems."""
        directory = self.user_files["objects"] / "pack"
        directory.mkdir(exist_ok=True)
        # The index comes last, since git finds a pack by it.
        for file in (f"{name}.pack", f"{name}.idx"):
            with (self.path / file).open("rb") as source, atomic_write(directory / file) as copy:
                shutil.copyfileobj(source, copy)

    def new_index(self, path: Path) -> "Index":
        """Returns an index that has no working tree."""
        return Index(self.git, self.path, path, self._env)

    def index_of_files(self, directory: Path, path: Path) -> "Index":
        return Index(self.git, directory, path, {**self._env, "GIT_WORK_TREE": directory})

    async def changed_entries(self, before: str, after: str) -> list[str]:
        """Returns the entries that turn one tree into another, with deletions first."""
        fields = (await self.run("diff-tree", "-r", "-z", "--no-renames", before, after)).names
        entries = []
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            _, mode, _, blob, _ = line.split()
            entries.append(f"{mode} {blob}\t{path}")
        return sorted(entries)

    async def both_versions(self, before: str, after: str) -> list[str]:
        """The entries that each tree has for the files that differ."""
        entries = await self.changed_entries(before, after)
        entries += await self.changed_entries(after, before)
        return [entry for entry in entries if not entry.startswith(REMOVED)]

    async def tree_with(self, base: str, entries: Iterable[str], index_path: Path) -> str:
        """The tree `base`, with these entries in place of its own."""
        index = self.new_index(index_path)
        await index.run("read-tree", base)
        await index.put(entries)
        return (await index.run("write-tree", "--missing-ok")).line


class Index(Struct, frozen=True):
    """An index of our own for a directory of files: the user's workspace, or a checkout."""

    git: Git
    directory: Path
    path: Path
    # Says which repository to use, and where new objects go.
    env: Mapping[str, str | Path]

    async def run(
        self, *arguments: str, stdin: str | None = None, accepts: Container[int] = (0,)
    ) -> GitOutput:
        env = {**self.env, "GIT_INDEX_FILE": self.path}
        return await self.git.run(self.directory, *arguments, env=env, stdin=stdin, accepts=accepts)

    async def put(self, entries: Iterable[str]) -> None:
        """Adds or replaces entries. An entry with the mode `REMOVED` removes its path."""
        await self.run("update-index", "-z", "--index-info", stdin=with_nuls(entries))

    async def add_all(self, excluded: Sequence[str]) -> list[str]:
        """Like `git add --all`. Returns the repositories within, which it cannot add."""
        await self.run("add", "--update", "--", *(f":(exclude,literal){path}" for path in excluded))
        untracked = (await self.run("ls-files", "-z", "--others", "--exclude-standard")).names
        prefixes = tuple(f"{path}/" for path in excluded)
        new = [path for path in untracked if not f"{path}/".startswith(prefixes)]
        if files := [path for path in new if not path.endswith("/")]:
            await self.run(
                "update-index", "--add", "--remove", "-z", "--stdin", stdin=with_nuls(files)
            )
        return [path for path in new if path.endswith("/")]

    async def diff(self, base: str, *options: str) -> Diff:
        """Returns the diff from the tree `base` to what the index holds."""
        output = await self.run(
            "diff-index", "--cached", "-z", "--raw", "--patch", "--full-index", "--no-renames",
            *(options or ["--binary"]), base,
        )  # fmt: skip
        # Each path follows a line of modes and ids. An empty entry comes before the patch.
        listing, _, patch = output.stdout.partition(b"\0\0")
        return Diff(os.fsdecode(listing).split("\0")[1::2], patch)


class UserSettings:
    """The user's git settings. Only those that are picked here apply to our repositories."""

    def __init__(self, listed: list[str]) -> None:
        """`listed` is what `git config -z --list` prints."""
        entries = (entry.partition("\n") for entry in listed)
        self._values = {name: value if has_value else "true" for name, has_value, value in entries}

    @property
    def shared(self) -> dict[str, str]:
        return {name: value for name, value in self._values.items() if _SHARED.fullmatch(name)}

    @property
    def filters(self) -> set[str]:
        return {match[1] for name in self._values if (match := _FILTER.fullmatch(name))}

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


def path_of(entry: str) -> str:
    return entry.partition("\t")[2]


def with_nuls(entries: Iterable[str]) -> str:
    return "".join(f"{entry}\0" for entry in entries)
