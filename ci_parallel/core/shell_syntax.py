"""Works out how the shell would quote each gap in a script.

Values always travel in variables, so a misreading here can split a word but never run one.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

GAP = "\0"  # no script can hold one

_WORD_ENDS = " \t\n;&|()<>`"
_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|()<>])+)""")
_KEYWORD = re.compile(
    r"(?:case|esac|let|\[\[|\]\]|(?:declare|local|typeset) +-\w*i\w*)(?![^\s;)&|])"
)
_SUBSCRIPT = re.compile(r"[A-Za-z_]\w*\[(?=[^\]\n]*\]\+?=)")
_PARAMETER = re.compile(r"[#!]?(?:\w+|[@*#?$!-])?")
_COMPARISON = r"(?:-(?:eq|ne|lt|le|gt|ge))"
_COMPARED_BEFORE = re.compile(rf"\s(?:{_COMPARISON}|-v)\s+\S*\Z")
_COMPARED_AFTER = re.compile(rf"\S*\s+{_COMPARISON}\s")
_COMMAND_START = re.compile(r"(?:\A|[;&|(){!`\n]|\b(?:if|then|else|elif|do|while|until))[ \t]*\Z")


class Quoting(Enum):
    WORD = auto()  # unquoted, and a whole word
    BARE = auto()  # unquoted, but a part of a word or the target of a redirection
    DOUBLE = auto()
    SINGLE = auto()
    ANSI = auto()  # $'…'
    COMMENT = auto()
    # The rest cannot carry a value.
    ARITHMETIC = "in arithmetic, where the shell would run it as code"
    QUOTED_HEREDOC = "in a quoted here-document, where no variable is expanded"
    DELIMITER = "as a here-document's delimiter"
    ESCAPED = "straight after a backslash or a '$'"
    PARAMETER = "as a variable's name"


class _Heredoc(NamedTuple):
    delimiter: str
    quoted: bool
    strips_tabs: bool


def quoting_of_gaps(pieces: Sequence[str]) -> list[Quoting]:
    """The quoting between each piece of a script and the next."""
    scanner = _Scanner(GAP.join(pieces))
    scanner.commands(until="")
    return scanner.found


class _Scanner:
    def __init__(self, text: str, *, in_arithmetic: bool = False) -> None:
        self.text = text
        self.at = 0
        self.found: list[Quoting] = []
        self.heredocs: list[_Heredoc] = []
        # Arithmetic runs what a value holds, however that value is quoted.
        self.in_arithmetic = in_arithmetic
        self.in_test = False

    def commands(self, until: str) -> None:
        open_cases = 0
        outer_arithmetic = self.in_arithmetic
        while char := self.peek():
            starts_word = self.at == 0 or self.text[self.at - 1] in _WORD_ENDS
            if char == until and not (char == ")" and open_cases):
                self.at += 1
                break
            if char in ";&|\n":
                self.in_arithmetic = outer_arithmetic
            if char == GAP:
                self.gap(Quoting.WORD if starts_word and self.stands_alone() else Quoting.BARE)
            elif char == "#" and starts_word:
                self.literal(until="\n", quoting=Quoting.COMMENT)
                self.at -= 1
            elif self.take("\n"):
                self.heredoc_bodies()
            elif self.take("(("):
                self.arithmetic("(", ")", depth=2)
            elif self.take("("):
                self.commands(until=")")
            elif self.take("<<<"):
                pass
            elif heredoc := _HEREDOC.match(self.text, self.at):
                self.heredoc_operator(heredoc)
            elif starts_word and (keyword := _KEYWORD.match(self.text, self.at)):
                open_cases = max(0, open_cases + self.keyword(keyword[0]))
            elif starts_word and (subscript := _SUBSCRIPT.match(self.text, self.at)):
                self.at = subscript.end()
                self.arithmetic("[", "]")
            else:
                self.unquoted()
        self.in_arithmetic = outer_arithmetic

    def keyword(self, word: str) -> int:
        """Note a reserved word; returns the change in the number of open `case` statements."""
        starts_command = _COMMAND_START.search(self.text, max(0, self.at - 200), self.at)
        self.at += len(word)
        if word in ("[[", "]]"):
            self.in_test = word == "[["
        elif starts_command and word in ("case", "esac"):
            return 1 if word == "case" else -1
        elif starts_command:
            self.in_arithmetic = True
        return 0

    def unquoted(self) -> None:
        if self.take("$'"):
            self.literal(until="'", quoting=Quoting.ANSI)
        elif self.take("'"):
            self.literal(until="'", quoting=Quoting.SINGLE)
        elif self.take('"'):
            self.expanding(until='"')
        else:
            self.expansion(Quoting.BARE)

    def expanding(self, until: str) -> None:
        """Double quotes, or the body of a here-document."""
        while self.peek() and not (until and self.take(until)):
            self.expansion(Quoting.DOUBLE)

    def expansion(self, quoting: Quoting) -> None:
        """One character, or all of the substitution that it opens."""
        if self.peek() == GAP:
            self.gap(quoting)
        elif self.text.startswith(("\\" + GAP, "$" + GAP), self.at):
            self.at += 1
            self.gap(Quoting.ESCAPED)
        elif self.take("$(("):
            self.arithmetic("(", ")", depth=2)
        elif self.take("$["):
            self.arithmetic("[", "]")
        elif self.take("$("):
            self.commands(until=")")
        elif self.take("`"):
            self.commands(until="`")
        elif self.take("${"):
            self.parameter(quoting)
        elif not self.take("$$"):
            self.at += 2 if self.peek() == "\\" else 1

    def parameter(self, outer: Quoting) -> None:
        name = _PARAMETER.match(self.text, self.at)
        self.at = name.end() if name else self.at
        if self.peek() == GAP:
            self.gap(Quoting.PARAMETER)
        if self.take("["):
            self.arithmetic("[", "]")
        if self.peek() == ":" and self.text[self.at + 1 : self.at + 2] not in "-=?+":
            self.arithmetic("{", "}")
            return
        while self.peek() and not self.take("}"):
            if outer is Quoting.DOUBLE and self.peek() == "'":
                self.at += 1
            else:
                self.unquoted()

    def arithmetic(self, opener: str, closer: str, depth: int = 1) -> None:
        outer, self.in_arithmetic = self.in_arithmetic, True
        while depth and (char := self.peek()):
            depth += (char == opener) - (char == closer)
            self.expansion(Quoting.ARITHMETIC)
        self.in_arithmetic = outer

    def literal(self, until: str, quoting: Quoting) -> None:
        while (char := self.peek()) and char != until:
            escapes = char == "\\" and quoting is Quoting.ANSI
            self.at += escapes
            if self.peek() == GAP:
                self.gap(Quoting.ESCAPED if escapes else quoting)
            else:
                self.at += 1
        self.at += 1

    def heredoc_operator(self, operator: re.Match[str]) -> None:
        word = operator[2]
        self.found += [Quoting.DELIMITER] * word.count(GAP)
        delimiter = re.sub(r"""['"\\]""", "", word)
        self.heredocs.append(_Heredoc(delimiter, delimiter != word, bool(operator[1])))
        self.at = operator.end()

    def heredoc_bodies(self) -> None:
        heredocs, self.heredocs = self.heredocs, []
        for delimiter, quoted, strips_tabs in heredocs:
            indent = r"\t*" if strips_tabs else ""
            closing = re.compile(rf"^{indent}{re.escape(delimiter)}$|\Z", re.MULTILINE)
            end = closing.search(self.text, min(self.at, len(self.text)))
            assert end, "the pattern matches the end of any text"
            body = self.text[self.at : end.start()]
            if quoted:
                self.found += [Quoting.QUOTED_HEREDOC] * body.count(GAP)
            else:
                scanner = _Scanner(body, in_arithmetic=self.in_arithmetic)
                scanner.expanding(until="")
                self.found += scanner.found
            self.found += [Quoting.DELIMITER] * end[0].count(GAP)
            self.at = end.end() + 1

    def stands_alone(self) -> bool:
        redirected = self.text[: self.at].rstrip(" \t").endswith(("<", ">", ">&", ">|"))
        return self.text[self.at + 1 : self.at + 2] in _WORD_ENDS and not redirected

    def gap(self, quoting: Quoting) -> None:
        compared = self.in_test and (
            _COMPARED_BEFORE.search(self.text, 0, self.at)
            or _COMPARED_AFTER.match(self.text, self.at)
        )
        is_code = (self.in_arithmetic or compared) and quoting is not Quoting.COMMENT
        self.found.append(Quoting.ARITHMETIC if is_code else quoting)
        self.at += 1

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, token: str) -> bool:
        found = self.text.startswith(token, self.at)
        self.at += len(token) * found
        return found
