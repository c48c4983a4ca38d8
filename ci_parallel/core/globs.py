"""Glob patterns, apart from the disk."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate, takewhile

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError

WILDCARD = re.compile(r"[*?[]")
_MOST_ALTERNATIVES = 100_000
_ALTERNATIVES = re.compile(r"\{([^{},]*+,[^{}]*+)\}")

# HFS+ leaves these out when it compares names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")

# In a value, these are part of a name. Each is kept as a NUL and a digit, since no path has a NUL.
_LITERAL_IN_VALUES = "[?{},!"
_HIDE = str.maketrans({one: f"\0{at}" for at, one in enumerate(_LITERAL_IN_VALUES)})
_HIDDEN = re.compile(r"\0(\d)")
_NOT_LITERAL = re.compile(r"[*?/]|\[[^/]*")


def expand_braces(pattern: str) -> set[str]:
    """`*.{md,txt}` gives `*.md` and `*.txt`. Raises StepError if there are too many."""
    done: set[str] = set()
    pending, room = {pattern}, MAX_TEXT_BYTES
    while pending:
        current, pending = pending, set()
        for one in current:
            match = _ALTERNATIVES.search(one)
            if match is None:
                done.add(one)
                continue
            before, after = one[: match.start()], one[match.end() :]
            for choice in match[1].split(","):
                pending.add(expanded := before + choice + after)
                room -= len(expanded)
                if room < 0 or len(done) + len(pending) > _MOST_ALTERNATIVES:
                    raise StepError(
                        Code.TOO_LARGE,
                        f"the glob's braces make too many patterns (the limit is "
                        f"{_MOST_ALTERNATIVES:,}); use * or [ab] instead",
                    )
    return done


def matches(pattern: str, path: str) -> bool:
    """Whether it matches the path or a directory above it. Wildcards match dot names too.

    A pattern also matches its own spelling, so a path such as `app/[id].ts` needs no escaping.
    """
    pattern = posixpath.normpath(pattern)
    if pattern == "." or f"{path}/".startswith(f"{pattern}/"):
        return True
    return any(_matches(one.split("/"), path.split("/")) for one in expand_braces(pattern))


def selecting(patterns: Sequence[str], path: str) -> list[str]:
    """The patterns that match the path, or none if one that starts with `!` does.

    A list of only exclusions stands for everything else.
    """
    excluding = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    including = [pattern for pattern in patterns if not pattern.startswith("!")]
    if any(matches(pattern, path) for pattern in excluding):
        return []
    if excluding and not including:
        return ["."]
    return [pattern for pattern in including if matches(pattern, path)]


def _matches(parts: list[str], names: list[str]) -> bool:
    # How many names the parts so far can have matched.
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            candidates = (at for at in reached if at < len(names))
            reached = {
                at + 1 for at in candidates if names[at] == part or fnmatchcase(names[at], part)
            }
            if not reached:
                return False
    return True


# Tells the names that lead into git's own directory.


def is_git_directory(name: str) -> bool:
    """In any case, as on macOS. On every system, since git will not track such a name on any."""
    return (name if name.isascii() else _INVISIBLE.sub("", name)).lower() == ".git"


def escape(text: str, *, keeps_stars: bool) -> str:
    return text.translate(_HIDE)


def shown(pattern: str, form: str = "{}") -> str:
    """With each character that was hidden written in that form."""
    if "\0" not in pattern:
        return pattern
    return _HIDDEN.sub(lambda found: form.format(_LITERAL_IN_VALUES[int(found[1])]), pattern)


class Glob:
    """One pattern without braces. A name also matches its own spelling, as `[id]` does."""

    def __init__(self, pattern: str) -> None:
        self._names = names = names_of(posixpath.normpath(pattern))
        self._spellings = list(map(shown, names))
        self._patterns = [shown(name, "[{}]").replace("[!]", "!") for name in names]
        fixed = list(takewhile(lambda name: not WILDCARD.search(name), names))
        # The path up to the first wildcard. Nothing outside it can match.
        self.base = shown(path_of(fixed))
        self._is_literal = set(names[len(fixed) :]) <= {"**"}

    @property
    def literals(self) -> list[str]:
        """Strings that are in every path that it covers."""
        return _literals_in("/".join(self._names))

    def literals_within(self, directory: str) -> tuple[set[str], bool]:
        """Strings of which a name in the directory must have one to match any part of the glob.

        And whether `**` lets it go on through any directory there.
        """
        reached = self.progress(directory)
        names = {self._names[at] if at < len(self._names) else "*" for at in reached}
        return {max(_literals_in(name), key=len) for name in names - {"**"}}, "**" in names

    def covers(self, path: str) -> bool:
        """Whether it matches the path or a directory above it."""
        if not path.startswith(self.base):
            return False
        if self._is_literal:
            return not self.base or path[len(self.base) :][:1] in ("", "/")
        return len(self._names) in self.progress(path)

    def may_match_within(self, directory: str) -> bool:
        if self._is_literal and self.covers(directory):
            return True
        return bool(self.progress(directory))

    def progress(self, path: str) -> set[int]:
        """How many of its names the path can have used up."""
        size = len(self._names)
        reached = self._past_stars({0})
        for name in names_of(path):
            if size in reached or not reached:
                break
            reached = self._past_stars(
                {
                    at + (self._names[at] != "**")
                    for at in reached
                    if self._spellings[at] == name or fnmatchcase(name, self._patterns[at])
                }
            )
        return reached

    def _past_stars(self, reached: set[int]) -> set[int]:
        """`**` may stand for no name at all."""
        for at, name in enumerate(self._names):
            if name == "**" and at in reached:
                reached.add(at + 1)
        return reached


class PathPatterns:
    """What any of the patterns matches, less what any that starts with `!` does."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self.included = {one: _globs(one) for one in patterns if not one.startswith("!")}
        self.excluded = [
            glob for one in patterns if one.startswith("!") for glob in _globs(one[1:])
        ]
        self.globs = [glob for globs in self.included.values() for glob in globs]
        # A computed list may name thousands of files, so no path is compared with every glob.
        self._by_base: dict[str, list[Glob]] = {}
        for glob in self.globs:
            self._by_base.setdefault(glob.base, []).append(glob)

    def globs_above(self, path: str) -> list[Glob]:
        """Those whose base is the path or a directory above it. No other can cover it."""
        bases = {"", "/", *parents_of(path), path}
        return [glob for base in bases for glob in self._by_base.get(base, ())]

    def covers(self, path: str) -> bool:
        return any(glob.covers(path) for glob in self.globs_above(path)) and not self.excludes(path)

    def unmatched(self, paths: Sequence[str]) -> list[str]:
        unused = set(self.globs)
        for path in paths:
            if not unused:
                break
            unused -= {glob for glob in self.globs_above(path) if glob.covers(path)}
        return [shown(text) for text, globs in self.included.items() if unused.issuperset(globs)]

    def matching(self, path: str) -> str:
        """The first pattern that covers the path."""
        return next(
            shown(one)
            for one, globs in self.included.items()
            if any(glob.covers(path) for glob in globs)
        )

    def excludes(self, path: str) -> bool:
        return bool(self.excluded) and any(glob.covers(path) for glob in self.excluded)

    def may_exclude_within(self, directory: str) -> bool:
        return any(glob.may_match_within(directory) for glob in self.excluded)


def _literals_in(pattern: str) -> list[str]:
    return [shown(text) for text in _NOT_LITERAL.split(pattern) if text] or [""]


def _globs(pattern: str) -> list[Glob]:
    return [Glob(one) for one in sorted(expand_braces(pattern))]


def names_of(path: str) -> list[str]:
    """The workspace itself is the empty path. An absolute path starts with the name `/`."""
    return ["/"] * path.startswith("/") + [
        name for name in path.split("/") if name not in ("", ".")
    ]


def path_of(names: Iterable[str]) -> str:
    return posixpath.join("", *names)


def parents_of(path: str) -> list[str]:
    """Of a normalised path, from the outermost, without the workspace itself."""
    return list(accumulate(path.split("/")[:-1], lambda parent, name: f"{parent}/{name}"))
