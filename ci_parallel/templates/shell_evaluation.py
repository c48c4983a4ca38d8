"""Finds the places where bash evaluates a value again, however well that value is quoted.

Nearly all of them come down to one rule: a subscript is expanded when it is evaluated, so
`a[$(command)]` runs the command wherever bash wants a number or the name of a variable.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct, field

from ci_parallel.core.structs import replace

# This stands for each template while a script is read. No script can contain it.
MARKER = "\0"

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_ASSIGNMENT = re.compile(r"(?P<target>[^=\[]*?(?:\[.*?\])?)\+?=", re.DOTALL)
_COMPARISONS = frozenset({"-eq", "-ne", "-lt", "-le", "-gt", "-ge"})
# For each builtin, the options that take an argument.
_OPTIONS = {"read": "adinNptu", "mapfile": "dnOsuCc", "wait": "p", "compgen": "oAGWFCXPSV"}


class Quoting(Enum):
    """How a template is quoted in a script."""

    WORD = auto()  # unquoted, and a whole word
    BARE = auto()  # unquoted, but a part of a word or the target of a redirection
    DOUBLE = auto()  # also here-documents and arithmetic, which expand in the same way
    SINGLE = auto()
    ANSI = auto()  # $'…'
    COMMENT = auto()
    # A template cannot stand in the remaining places, whose values complete the error message.
    QUOTED_HEREDOC = "in a quoted here-document, where no variable is expanded"
    DELIMITER = "as a here-document's delimiter"
    ESCAPED = "straight after a backslash or a '$'"
    PARAMETER = "as a variable's name"

    @property
    def is_error(self) -> bool:
        return isinstance(self.value, str)

    @property
    def form(self) -> str:
        """A `%` format that wraps a variable's expansion so that it gives exactly one word."""
        return _FORMS.get(self, '"%s"')


_FORMS = {Quoting.DOUBLE: "%s", Quoting.SINGLE: "'\"%s\"'", Quoting.ANSI: "'\"%s\"$'"}

# bash evaluates what is assigned to these: the first as arithmetic, the second as a quoted string.
INTEGER_VARIABLES = frozenset({"RANDOM", "SRANDOM", "OPTIND", "HISTCMD"})
EXPANDED_VARIABLES = frozenset({"PS4", "BASH_ENV"})

_NOT_SPECIAL = rf"(?!(?:{'|'.join(sorted(INTEGER_VARIABLES | EXPANDED_VARIABLES))})\b)"
_NAME = rf"{_NOT_SPECIAL}(?!-)[\w.:-]*(?:\[[0-9@]+\])?"
_NOT_AN_ARRAY = r"(?!\(.*[$`<>]).*"


class Check(Enum):
    """What a value must look like in a place where the shell evaluates it again."""

    INTEGER = r"[-+]?[0-9]+", "is used in arithmetic, so it must be an integer"
    NAME = _NAME, "is used as a variable's name, so it must be a plain name that is not special"
    DECLARATION = (
        rf"{_NAME}(?:\+?={_NOT_AN_ARRAY})?",
        "is used to declare a variable, so it must be NAME or NAME=value",
    )
    PLAIN = (
        r"[\w@%+=:,./ -]*",
        "is expanded a second time by the shell, so it may hold only letters, digits, spaces "
        "and _@%+=:,./-",
    )
    NO_SUBSTITUTION = (
        r"(?!.*(?:`|\$[({\[]|[<>]\()).*",
        "may be evaluated again by the shell, so it cannot hold a substitution such as $(…)",
    )
    NO_ARRAY = _NOT_AN_ARRAY, "would be run as an array's definition; assign it as NAME=(…)"
    NO_OPTION = r"(?!-v|-\Z).*", "would be taken for printf's option -v; write printf '%s' first"

    def __init__(self, pattern: str, reason: str) -> None:
        self._pattern = pattern
        self.reason = reason

    def accepts(self, text: str) -> bool:
        return re.fullmatch(self._pattern, text, re.DOTALL) is not None


class Site(Struct):
    """The place of one template in a script, and the checks that its value must pass."""

    quoting: Quoting
    checks: list[Check] = field(default_factory=list)
    # These apply only to a list's elements, whose extra words may land in places of another kind.
    list_checks: list[Check] = field(default_factory=list)
    # Its quoting in each piece of code that the shell parses later, such as a trap's action.
    later_quotings: list[Quoting] = field(default_factory=list)


class Use(Struct, frozen=True):
    """A template's value, or something made from it, at an offset within a word."""

    offset: int
    site: Site
    # False where the word gets only something made from the value, such as a command's output.
    is_direct: bool


class Word(Struct):
    """A word with its quotes removed. Its text has a MARKER for each direct use of a value."""

    text: str = ""
    uses: list[Use] = field(default_factory=list)

    def __getitem__(self, part: slice) -> "Word":
        start, stop, _ = part.indices(len(self.text))
        inside = [use for use in self.uses if start <= use.offset < stop]
        return Word(self.text[part], [replace(use, offset=use.offset - start) for use in inside])

    def add_value(self, site: Site) -> None:
        self.uses.append(Use(len(self.text), site, is_direct=True))
        self.text += MARKER

    def add_expansion(self, sites: list[Site], name: str = "_") -> None:
        self.uses += [Use(len(self.text), site, is_direct=False) for site in sites]
        self.text += f"${name}"

    def extend(self, other: "Word") -> None:
        self.uses += [replace(use, offset=use.offset + len(self.text)) for use in other.uses]
        self.text += other.text

    def require(self, check: Check) -> None:
        """Add the check to each value in the word.

        A value that only feeds a command may be any ordinary text, such as a file's name.
        """
        for use in self.uses:
            use.site.checks.append(check if use.is_direct else Check.NO_SUBSTITUTION)

    def require_of_lists(self, check: Check) -> None:
        for use in self.uses:
            use.site.list_checks.append(check)


class _Assignment(NamedTuple):
    name: str
    value: Word
    # The variable gets only a part of the value, or something made from it.
    is_partial: bool = False


class Evaluations:
    """The scanner reports here what a script does, and this adds checks to its templates.

    What is known about a variable holds for the whole script, since a function or a loop can run
    an earlier line after a later one. So the checks that depend on it wait for `finish`.
    """

    def __init__(self) -> None:
        # Words that the shell will parse as code, for the scanner to read in their turn.
        self.code: list[Word] = []
        self.has_pipeline = False
        # The option letters with which each variable is declared.
        self._attributes: defaultdict[str, set[str]] = defaultdict(set)
        self._unbound_references: set[str] = set()
        self._evaluated: set[str] = set()
        self._assignments: list[_Assignment] = []
        self._declarations: list[_Assignment] = []
        self._subscripts: list[tuple[str, Word, Check]] = []

    def arithmetic(self, word: Word) -> None:
        word.require(Check.INTEGER)
        self._evaluated.update(_IDENTIFIER.findall(word.text))

    def evaluates(self, name: str) -> None:
        self._evaluated.add(name)

    def subscript(self, name: str, word: Word, as_key: Check = Check.NO_SUBSTITUTION) -> None:
        """Note a subscript. The check `as_key` applies if the array turns out to be associative."""
        self._attributes[name].add("a")
        self._subscripts.append((name, word, as_key))

    def assign(self, name: str, value: Word) -> None:
        self._assignments.append(_Assignment(name, value))

    def array(self, name: str, elements: Iterable[Word]) -> None:
        self._attributes[name].add("a")
        for element in elements:
            self.assign(name, element)

    def variable(self, word: Word) -> str:
        """Check a word that names a variable or one of its elements, and return the name."""
        name = word.text.partition("[")[0]
        word[: len(name)].require(Check.NAME)
        if name != word.text:
            self.subscript(name, word[len(name) :], as_key=Check.PLAIN)
        return name

    def conditional(self, words: list[Word]) -> None:
        """Check the words between `[[` and `]]`."""
        for left, right in pairwise(words):
            if right.text in _COMPARISONS:
                self.arithmetic(left)
            if left.text in _COMPARISONS:
                self.arithmetic(right)
            if left.text == "-v":
                self.variable(right)

    def command(self, words: list[Word], here_strings: list[Word]) -> None:
        """Check a simple command, given without its assignments and redirections."""
        while words and words[0].text in ("command", "builtin", "coproc"):
            _, words = _parse_options(words[1:])
        if not words:
            return
        name, arguments = words[0].text, words[1:]
        match name:
            case "declare" | "typeset" | "local" | "export" | "readonly":
                self._declare(name, arguments)
            case "read" | "mapfile" | "readarray":
                self._read("read" if name == "read" else "mapfile", arguments, here_strings)
            case "printf":
                self._printf(arguments)
            case "test" | "[":
                self._test(arguments)
            case "let":
                for word in arguments:
                    self.arithmetic(word)
            case "unset":
                for word in _parse_options(arguments)[1]:
                    self.variable(word)
            case "wait":
                self._wait(arguments)
            case "for" | "select":
                for word in arguments[2:]:
                    self.assign(arguments[0].text, word)
            case "trap":
                self.code += [word for word in arguments if word.text != "--"][:1]
            case "alias":
                self.code += [word[word.text.find("=") + 1 :] for word in arguments]
            case "compgen":
                options, _ = _parse_options(arguments, _OPTIONS[name])
                options.get("W", Word()).require(Check.PLAIN)
                self.code.append(options.get("C", Word()))

    def finish(self) -> None:
        for name, word, as_key in self._subscripts:
            if "A" in self._attributes[name]:
                word.require(as_key)
            else:
                self.arithmetic(word)
        for name, value, _ in self._declarations:
            # `declare a="(…)"` parses the quoted text as code, if the variable is an array.
            if self._attributes[name] & {"a", "A"} or not name.isidentifier():
                value.require(Check.PLAIN if value.text.startswith("(") else Check.NO_ARRAY)
        has_integers = any("i" in letters for letters in self._attributes.values())
        for name, value, is_partial in self._assignments:
            if check := self._check_for(name, has_integers):
                value.require(Check.NO_SUBSTITUTION if is_partial else check)

    def _check_for(self, name: str, has_integers: bool) -> Check | None:
        if "i" in self._attributes[name] or name in INTEGER_VARIABLES:
            return Check.INTEGER
        if name in self._unbound_references:
            return Check.NAME
        if name in EXPANDED_VARIABLES:
            return Check.PLAIN
        may_be_any = "n" in self._attributes[name] or not name.isidentifier()
        if name in self._evaluated or (may_be_any and has_integers):
            return Check.NO_SUBSTITUTION
        return None

    def _declare(self, builtin: str, arguments: list[Word]) -> None:
        options, operands = _parse_options(arguments)
        only_marks = builtin in ("export", "readonly")
        letters = set(options) - ({"n"} if only_marks else set())
        for word in operands:
            assignment = _ASSIGNMENT.match(word.text)
            if assignment is None:
                self._declare_without_value(word, letters)
                continue
            name = self.variable(word[: assignment.end("target")])
            value = word[assignment.end() :]
            self._attributes[name] |= letters
            if "n" in letters:
                self.variable(value)
            self.assign(name, value)
            if not only_marks or letters & {"a", "A"}:
                self._declarations.append(_Assignment(name, value))

    def _declare_without_value(self, word: Word, letters: set[str]) -> None:
        if MARKER in word.text and "[" not in word.text and not letters & {"i", "n"}:
            # The value may bring its own `=`.
            word.require(Check.DECLARATION)
            self.assign(word.text, word)
            return
        name = self.variable(word)
        self._attributes[name] |= letters
        if "n" in letters:
            self._unbound_references.add(name)

    def _read(self, builtin: str, arguments: list[Word], here_strings: list[Word]) -> None:
        options, operands = _parse_options(arguments, _OPTIONS[builtin])
        for word in [options["a"]] if "a" in options else operands:
            name = self.variable(word)
            if builtin == "mapfile" or "a" in options:
                self._attributes[name].add("a")
            self._assignments += [_Assignment(name, text, is_partial=True) for text in here_strings]
        if "C" in options:
            self.code.append(options["C"])

    def _printf(self, arguments: list[Word]) -> None:
        options, operands = _parse_options(arguments, "v")
        if "v" in options:
            name = self.variable(options["v"])
            self._assignments += [_Assignment(name, word, is_partial=True) for word in operands]
        if operands and "-" not in options:
            text = operands[0].text
            operands[0][: len(text) - len(text.lstrip(MARKER))].require(Check.NO_OPTION)

    def _wait(self, arguments: list[Word]) -> None:
        options, operands = _parse_options(arguments, _OPTIONS["wait"])
        self.variable(options.get("p", Word()))
        for word in operands:
            word.require(Check.NO_SUBSTITUTION)

    def _test(self, arguments: list[Word]) -> None:
        # Unlike `[[`, this finds its operators after expansion, so a value can be the `-v`.
        for word in arguments:
            word.require_of_lists(Check.NO_SUBSTITUTION)
        for left, right in pairwise(arguments):
            if left.text == "-v":
                self.variable(right)
            elif MARKER in left.text and left.text.replace(MARKER, "") in ("", "-"):
                right.require(Check.NO_SUBSTITUTION)


def _parse_options(
    words: list[Word], with_argument: str = ""
) -> tuple[dict[str, Word], list[Word]]:
    """Split a builtin's words into options, by letter, and operands. `--` has the key "-"."""
    options: dict[str, Word] = {}
    rest = list(words)
    while rest and len(rest[0].text) > 1 and rest[0].text[0] in "-+" and "-" not in options:
        word = rest.pop(0)
        if word.text[0] == "+" and with_argument:
            return options, [word, *rest]
        for index, letter in enumerate(word.text[1:], 1):
            word[index : index + 1].require(Check.NAME)
            if letter in with_argument:
                argument = word[index + 1 :] if word.text[index + 1 :] or not rest else rest.pop(0)
                argument.require_of_lists(Check.NO_SUBSTITUTION)
                options[letter] = argument
                break
            if word.text[0] == "-":
                options[letter] = Word()
        # An option that comes from a value could give the operands any meaning.
        if MARKER in options:
            for operand in rest:
                operand.require(Check.NO_SUBSTITUTION)
    return options, rest
