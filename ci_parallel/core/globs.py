"""The glob language: braces, wildcards and escaped template values. Nothing here reads the disk.

Globs have two modes. `for_each` lists paths as a shell does, so its wildcards skip dot names.
Every other key describes a set of files, `PathPatterns`, which must miss nothing: wildcards match
dot names, and a directory stands for everything in it. `system.tree` searches the disk in both.

bracex expands the braces and wcmatch matches the names. A path is matched one name at a time, so
that a search can tell which directories it need not enter.
"""

import posixpath
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, takewhile

import bracex
from wcmatch import fnmatch

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError

WILDCARD = re.compile(r"[*?[]")
_MAX_ALTERNATIVES = 100_000

# A backslash is an ordinary character in a glob. `escape` writes each of these characters as a NUL
# and its position here instead, since no path contains a NUL. Cache keys depend on the order.
_SPECIAL = "[?{},!*"
_ESCAPES = {ord(character): f"\0{position}" for position, character in enumerate(_SPECIAL)}
_ESCAPES_BUT_STAR = _ESCAPES | {ord("*"): "*"}
_ESCAPED = re.compile(r"\0([0-6])")
# bracex would read these as in Bash: as an escape, a range such as `{1..3}`, and `${name}`.
_SPECIAL_IN_BASH = re.compile(r"[\\.$]")
_NOT_LITERAL = re.compile(r"[*?/]|\[[^/]*")

# HFS+ ignores these characters when it compares names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


class PathPatterns:
    """A set of paths: those that any pattern covers, except where a pattern with `!` does.

    The constructor raises StepError if braces make too many patterns.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self.included = {text: _globs_of(text) for text in patterns if not text.startswith("!")}
        self.excluded = [
            glob for text in patterns if text.startswith("!") for glob in _globs_of(text[1:])
        ]
        self.globs = [glob for globs in self.included.values() for glob in globs]
        # A computed list may name thousands of files, so a path is not compared with every glob.
        self._by_base: dict[str, list[Glob]] = {}
        for glob in self.globs:
            self._by_base.setdefault(glob.base, []).append(glob)

    @classmethod
    def as_filter(cls, patterns: Sequence[str]) -> "PathPatterns":
        """Builds the set for a list such as `allow` or `include`, whose values are not escaped.

        Each pattern also matches its whole spelling, braces included, since it may be a file's
        name. A list that has only exclusions stands for everything else.
        """
        exclusions = [text[1:] for text in patterns if text.startswith("!")]
        inclusions = [text for text in patterns if not text.startswith("!")]
        if exclusions and not inclusions:
            inclusions = ["."]
        spelled = [*map(escape, inclusions), *(f"!{escape(text)}" for text in exclusions)]
        return cls(list(dict.fromkeys([*patterns, *spelled])))

    def covers(self, path: str) -> bool:
        return any(glob.covers(path) for glob in self.globs_above(path)) and not self.excludes(path)

    def excludes(self, path: str) -> bool:
        return any(glob.covers(path) for glob in self.excluded)

    def may_exclude_within(self, directory: str) -> bool:
        return any(glob.may_match_within(directory) for glob in self.excluded)

    def globs_above(self, path: str) -> "list[Glob]":
        """Returns the globs whose base is the path or one of its parents. No other can cover it."""
        bases = {"", "/", *parents_of(path), path}
        return [glob for base in bases for glob in self._by_base.get(base, ())]

    def unmatched(self, paths: Sequence[str]) -> list[str]:
        """Returns the patterns that cover none of the paths."""
        unused = set(self.globs)
        for path in paths:
            if not unused:
                break
            unused -= {glob for glob in self.globs_above(path) if glob.covers(path)}
        return [shown(text) for text, globs in self.included.items() if unused.issuperset(globs)]

    def matching(self, path: str) -> str:
        """Returns the first pattern that covers the path."""
        return next(
            shown(text)
            for text, globs in self.included.items()
            if any(glob.covers(path) for glob in globs)
        )


class Glob:
    """One pattern of a `PathPatterns`, with its braces expanded."""

    def __init__(self, pattern: str) -> None:
        self._names = names_of(posixpath.normpath(pattern))
        fixed = list(takewhile(lambda name: not WILDCARD.search(name), self._names))
        # The path up to the first wildcard. Nothing outside it can match.
        self.base = shown(posixpath.join("", *fixed))
        self._is_literal = set(self._names[len(fixed) :]) <= {"**"}

    @property
    def literals(self) -> list[str]:
        """Strings that occur in every path that the glob covers."""
        return [shown(text) for text in _NOT_LITERAL.split("/".join(self._names)) if text] or [""]

    def covers(self, path: str) -> bool:
        """Whether the glob matches the path or one of its parents."""
        if not path.startswith(self.base):
            return False
        if self._is_literal:
            return not self.base or path[len(self.base) :][:1] in ("", "/")
        return len(self._names) in self.progress(path)

    def may_match_within(self, directory: str) -> bool:
        return bool(self.progress(directory))

    def next_names(self, directory: str) -> set[str]:
        """Returns the names of the glob that an entry of the directory could match next."""
        names = [*self._names, "*"]  # everything in a covered directory is covered
        return {names[position] for position in self.progress(directory)}

    def progress(self, path: str) -> set[int]:
        """Returns each position in the glob's names that matching the path can have reached.

        With `**` there may be several. Following all of them at once avoids backtracking.
        """
        positions = self._skip_double_stars({0})
        for name in names_of(path):
            if len(self._names) in positions or not positions:
                break
            positions = self._skip_double_stars(
                {
                    position if self._names[position] == "**" else position + 1
                    for position in positions
                    if name_matcher(self._names[position])(name)
                }
            )
        return positions

    def _skip_double_stars(self, positions: set[int]) -> set[int]:
        """Adds the position after each `**` that is reached, since it may match no name at all."""
        for position, name in enumerate(self._names):
            if name == "**" and position in positions:
                positions.add(position + 1)
        return positions


def _globs_of(pattern: str) -> list[Glob]:
    return [Glob(alternative) for alternative in sorted(expand_braces(pattern))]


@lru_cache(maxsize=32_768)
def name_matcher(pattern: str, *, like_shell: bool = False) -> Callable[[str], object]:
    """Returns a test of whether a file's name matches one name of a glob.

    Unless `like_shell` is set, wildcards match a leading dot, and the pattern also matches its own
    spelling, so that `[id].ts` needs no escaping.
    """
    if not WILDCARD.search(pattern):
        return shown(pattern).__eq__
    alternatives = [_unescape(pattern.replace("\\", "\\\\"), prefix="\\")]
    flags = fnmatch.CASE
    if not like_shell:
        alternatives.append(fnmatch.escape(shown(pattern)))
        flags |= fnmatch.DOTMATCH
    # A bare regular expression is the fastest test, and it runs on every name in a directory.
    expressions, _ = fnmatch.translate(alternatives, flags=flags)
    return re.compile("|".join(expressions)).match


def expand_braces(pattern: str) -> set[str]:
    """Turns `*.{md,txt}` into `*.md` and `*.txt`. Raises StepError if there are too many."""
    if "{" not in pattern:
        return {pattern}
    quoted = _SPECIAL_IN_BASH.sub(r"\\\g<0>", pattern)
    alternatives, room = set(), MAX_TEXT_BYTES
    try:
        for alternative in bracex.iexpand(quoted, limit=_MAX_ALTERNATIVES, return_empty=True):
            alternatives.add(alternative)
            room -= len(alternative)
            if room < 0:
                raise bracex.ExpansionLimitException
    except (bracex.ExpansionLimitException, RecursionError):
        raise StepError(
            Code.TOO_LARGE,
            f"the glob's braces make too many patterns (the limit is {_MAX_ALTERNATIVES:,}); "
            "use * or [ab] instead",
        ) from None
    return alternatives


def escape(text: str, *, keeps_stars: bool = False) -> str:
    """Returns a pattern that matches the text literally. `shown` reverses it."""
    return text.translate(_ESCAPES_BUT_STAR if keeps_stars else _ESCAPES)


def shown(pattern: str) -> str:
    """Returns the pattern without its escapes, for use in a message or as a path."""
    return _unescape(pattern, prefix="")


def _unescape(pattern: str, prefix: str) -> str:
    return _ESCAPED.sub(lambda match: prefix + _SPECIAL[int(match[1])], pattern)


def names_of(path: str) -> list[str]:
    """Splits a path. The workspace has no names, and an absolute path starts with the name `/`."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    return ["/", *names] if path.startswith("/") else names


def parents_of(path: str) -> list[str]:
    """Returns the parents of a normalised path, outermost first, without the workspace itself."""
    return list(accumulate(path.split("/")[:-1], lambda parent, name: f"{parent}/{name}"))


def is_git_directory(name: str) -> bool:
    """Whether the name is `.git` in any spelling that macOS takes for it.

    The answer is the same on every system, since git tracks such a name on none.
    """
    return (name if name.isascii() else _INVISIBLE.sub("", name)).lower() == ".git"
