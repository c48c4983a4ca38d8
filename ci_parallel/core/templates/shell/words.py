"""The words of a script, and what is known about each template in them."""

import re
from enum import Enum, auto

from msgspec import Struct, field

from ci_parallel.core.structs import replace

MARKER = "\0"  # no script can hold one


class Quoting(Enum):
    WORD = auto()  # unquoted, and a whole word
    BARE = auto()  # unquoted, but a part of a word or the target of a redirection
    DOUBLE = auto()  # also here-documents and arithmetic, which expand in the same way
    SINGLE = auto()
    ANSI = auto()  # $'…'
    COMMENT = auto()
    # The rest cannot carry a value.
    QUOTED_HEREDOC = "in a quoted here-document, where no variable is expanded"
    DELIMITER = "as a here-document's delimiter"
    ESCAPED = "straight after a backslash or a '$'"
    PARAMETER = "as a variable's name"

    @property
    def is_error(self) -> bool:
        return isinstance(self.value, str)

    @property
    def form(self) -> str:
        """What must stand around a variable's expansion here, for it to give exactly one word."""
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
    """One template in a script."""

    quoting: Quoting
    # The quoting with which its value is written in the log and in the resume fingerprint.
    shown_as: Quoting
    checks: list[Check] = field(default_factory=list)
    # For the elements of a list, whose extra words may land in places of another kind.
    list_checks: list[Check] = field(default_factory=list)
    # Its quoting in each piece of code that the shell parses later, such as a trap's action.
    later_quotings: list[Quoting] = field(default_factory=list)

    @property
    def splits_lists(self) -> bool:
        return self.quoting is Quoting.WORD and self.shown_as is Quoting.WORD


class Use(Struct, frozen=True):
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
        self.uses += [Use(len(self.text), one, is_direct=False) for one in sites]
        self.text += f"${name}"

    def extend(self, other: "Word") -> None:
        self.uses += [replace(use, offset=use.offset + len(self.text)) for use in other.uses]
        self.text += other.text

    def require(self, check: Check) -> None:
        """A value that only feeds a command may be any ordinary text, such as a file's name."""
        for use in self.uses:
            use.site.checks.append(check if use.is_direct else Check.NO_SUBSTITUTION)

    def require_of_lists(self, check: Check) -> None:
        for use in self.uses:
            use.site.list_checks.append(check)
