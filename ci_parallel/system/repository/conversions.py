"""Files as the user's git sees them, after its filters and its rules for line endings."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.store import REMOVED, Index, Store, path_of, with_nuls

# So much of a line is enough to recognise it, also where git cuts it short in a hunk's header.
_LINE_START = 60


class Conversions:
    def __init__(self, store: Store, directories: Directories) -> None:
        self._store = store
        self._directories = directories

    def copy_of_index(self, *, writes_to_user: bool) -> Index:
        """The user's index, for commands that run with the user's configuration."""
        store = self._store
        env = {} if writes_to_user else {"GIT_OBJECT_DIRECTORY": store.objects}
        index = Index(store.git, store.root, self._directories.new_path(), env)
        with suppress(FileNotFoundError):
            # With its time, by which git tells whether it can trust the files' times.
            shutil.copy2(store.user_files["index"], index.path)
        return index

    async def cleaned(self, index: Index, entry: str, *options: str) -> str:
        """An entry of ours, with the blob that the user's git makes of its file."""
        (mode, blob, *_), path = entry.split(), path_of(entry)
        file = self._directories.new_path()
        file.write_bytes((await self._store.run("cat-file", "blob", blob)).stdout)
        options = options or (("--no-filters",) if mode == "120000" else (f"--path={path}",))
        made = await index.run("hash-object", "-w", *options, str(file))
        file.unlink()
        return f"{mode} {made.line}\t{path}"

    async def hidden_lines(self, before: str, index: Index, paths: Sequence[str]) -> set[bytes]:
        """The starts of the lines that a filter keeps out of the repository, as encryption does.

        They are those of the files at `paths`, in the tree `before` and in `index`.
        """
        store, hidden = self._store, set[bytes]()
        if not store.settings.filters - {"lfs"}:
            return hidden
        after = (await index.run("write-tree", "--missing-ok")).line
        user_index = self.copy_of_index(writes_to_user=False)
        filtered = await self._filtered(user_index, paths)
        newly_filtered: set[str] = set()
        if any(path.endswith(".gitattributes") for path in paths):
            await user_index.run("read-tree", after)
            newly_filtered = await self._filtered(user_index, paths, "--cached") - filtered
        if not (filtered or newly_filtered):
            return hidden
        for entry in await store.both_versions(before, after):
            if path_of(entry) in filtered:
                visible = await self._lines_of(await self.cleaned(user_index, entry))
                hidden |= await self._lines_of(entry) - visible
            elif path_of(entry) in newly_filtered:
                hidden |= await self._lines_of(entry)
        return {line[:_LINE_START] for line in hidden}

    async def converted_tree(self, excluded: Sequence[str]) -> str:
        """The workspace as `git add --all` would stage it."""
        index = self.copy_of_index(writes_to_user=False)
        await index.add_all(excluded)
        return (await index.run("write-tree", "--missing-ok")).line

    async def view_after(self, view: str, before: str, after: str) -> str:
        """`view` is the converted form of the tree `before`. This gives that of `after`."""
        store = self._store
        converted = set(map(path_of, await store.changed_entries(before, view)))
        user_index = self.copy_of_index(writes_to_user=False)
        entries = [
            await self.cleaned(user_index, entry)
            if path_of(entry) in converted and not entry.startswith(REMOVED)
            else entry
            for entry in await store.changed_entries(before, after)
        ]
        return await store.tree_with(view, entries, self._directories.new_path())

    async def as_on_disk(self, tree: str, paths: Sequence[str]) -> str:
        """The tree, with these of its files as the user's git would check them out."""
        store, directory = self._store, self._directories.new_path()
        directory.mkdir()
        index = self.copy_of_index(writes_to_user=False)
        await index.run("read-tree", tree)
        checkout = ("checkout-index", f"--prefix={directory}/", "-z", "--stdin")
        await index.run(*checkout, stdin=with_nuls(paths))
        own = store.index_of_files(directory, self._directories.new_path())
        await own.run("read-tree", tree)
        await own.run("update-index", "-z", "--stdin", stdin=with_nuls(paths))
        return (await own.run("write-tree")).line

    async def _filtered(self, index: Index, paths: Iterable[str], *options: str) -> set[str]:
        """LFS only stores a file elsewhere, so it hides nothing."""
        asked = ("check-attr", "-z", "--stdin", *options, "filter")
        fields = (await index.run(*asked, stdin=with_nuls(paths))).names
        filters = zip(fields[::3], fields[2::3], strict=True)
        return {path for path, name in filters if name in self._store.settings.filters - {"lfs"}}

    async def _lines_of(self, entry: str) -> set[bytes]:
        content = (await self._store.run("cat-file", "blob", entry.split()[1])).stdout
        return {line.strip() for line in content.splitlines()} - {b""}
