"""Reads a script as the shell would, to learn how each template in it is quoted and used.

Values always travel in variables, so a misread quote can split a word but never run one. The places
where the shell evaluates a variable's content are found by `shell_evaluation`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from ci_parallel.templates.shell_evaluation import MARKER, Check, Evaluations, Quoting, Site, Word

_WORD_ENDS = " \t\n;&|()<>"
_BLANKS = re.compile(r"(?:[ \t]|\\\n)+")
_HEREDOC = re.compile(r"""[0-9]*<<(?!<)(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|()<>])+)""")
_REDIRECTION = re.compile(r"[0-9]*(<<<|&>>?|[<>]&|>[>|]|<>|[<>](?!\())")
_ASSIGNED = re.compile(r"([A-Za-z_]\w*)(?:\\\n)*(?=\+?=|\[(?:.|\\\n)*?\]\+?=)")
_ARRAY_START = re.compile(r"([A-Za-z_]\w*)\+?=")
_ELEMENT_SUBSCRIPT = re.compile(r"(?=\[(?:.|\\\n)*?\]\+?=)")
_DESCRIPTOR_ELEMENT = re.compile(r"\{\w+\[.*\]\}")
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`?", re.DOTALL)
_PARAMETER = re.compile(r"([#!]?)(\w+|[@*#?$!-]|)")
_DEFAULT_OPERATOR = re.compile(r":?[-=+?]")
# Reserved words after which a command starts, and the options of `time`.
_BEFORE_COMMAND = frozenset(
    {"!", "{", "if", "then", "else", "elif", "do", "while", "until", "time", "-p", "--"}
)


class _Heredoc(NamedTuple):
    delimiter: str
    quoted: bool
    strips_tabs: bool


class _Command(Struct):
    words: list[Word] = field(default_factory=list)
    here_strings: list[Word] = field(default_factory=list)


def find_sites(pieces: Sequence[str]) -> list[Site]:
    """Describe the site of each template in a script, given the pieces of text around them."""
    evaluations = Evaluations()
    sites = _scan(MARKER.join(pieces), evaluations)
    _scan_later_code(evaluations)
    return sites


def has_pipeline(script: str) -> bool:
    evaluations = Evaluations()
    try:
        _scan(script, evaluations)
    except RecursionError:
        return "|" in script
    return evaluations.has_pipeline


def _scan(text: str, evaluations: Evaluations) -> list[Site]:
    scanner = _Scanner(text, evaluations)
    scanner.commands()
    return scanner.sites


def _scan_later_code(evaluations: Evaluations) -> None:
    """Scan what the shell parses later, such as a trap's action, and complete all the checks."""
    pairs: list[tuple[Site, Site]] = []
    while evaluations.code:
        word = evaluations.code.pop()
        if word.text == MARKER:
            continue  # a value that is the whole action is meant as code, as it is for `eval`
        Word(uses=[use for use in word.uses if not use.is_direct]).require(Check.NO_SUBSTITUTION)
        direct = [use.site for use in word.uses if use.is_direct]
        pairs += zip(direct, _scan(word.text, evaluations), strict=True)
    evaluations.finish()
    for outer, inner in reversed(pairs):
        outer.checks += inner.checks
        if inner.quoting.is_error:
            outer.checks.append(Check.PLAIN)
        else:
            outer.later_quotings = [inner.quoting, *inner.later_quotings]


class _Scanner:
    """Each method reads one construct. A method that is given a word appends what it reads."""

    def __init__(self, text: str, evaluations: Evaluations) -> None:
        self.text = text
        self.position = 0
        self.evaluations = evaluations
        self.sites: list[Site] = []
        self.heredocs: list[_Heredoc] = []

    def commands(self, *, in_parentheses: bool = False) -> None:
        open_cases = 0
        # In the patterns of a `case`, a `|` separates alternatives.
        in_patterns = False
        while self.peek():
            words = self.command()
            first = words[0].text if words else ""
            if first == "case" and len(words) > 1:
                open_cases += 1
                in_patterns = True
            elif first == "esac" and open_cases:
                open_cases -= 1
                in_patterns = False
            if self.take(")"):
                if in_parentheses and not open_cases:
                    return
                in_patterns = False
            elif self.take(";;") or self.take(";&"):
                in_patterns = True
            elif self.take("|"):
                self.evaluations.has_pipeline |= not (self.take("|") or in_patterns)
            elif in_patterns and self.take("("):
                pass
            elif self.take("(("):
                self.arithmetic("(", ")", depth=2)
            elif self.take("("):
                self.commands(in_parentheses=True)
            elif self.take("\n"):
                self.heredoc_bodies()
            else:
                self.position += 1

    def command(self) -> list[Word]:
        """Read a simple command, up to the operator that ends it."""
        command = _Command()
        while char := self.peek():
            if self.match(_BLANKS):
                pass
            elif char == "#":
                self.comment()
            elif heredoc := self.match(_HEREDOC):
                self.heredoc_operator(heredoc)
            elif redirection := self.match(_REDIRECTION):
                self.redirection(redirection[1], command)
            elif char in "\n;&|()":
                break
            elif not command.words and (assigned := self.match(_ASSIGNED)):
                self.assignment(assigned[1])
            else:
                self.command_word(command.words)
        self.evaluations.command(command.words, command.here_strings)
        return command.words

    def command_word(self, words: list[Word]) -> None:
        word = self.word()
        if self.peek() in ("<", ">") and _DESCRIPTOR_ELEMENT.fullmatch(word.text):
            self.evaluations.variable(word[1:-1])  # `{a[1]}>file` stores a descriptor
        elif not words and word.text == "[[":
            self.conditional()
        elif len(words) in (1, 2) and _opens_body(words, word):
            words.clear()
        elif words or word.text not in _BEFORE_COMMAND:
            words.append(word)

    def redirection(self, operator: str, command: _Command) -> None:
        self.match(_BLANKS)
        target = self.word()
        if operator == "<<<":
            command.here_strings.append(target)
        elif operator == ">&":
            # If it is not a descriptor, bash expands it again as the name of a file.
            target.require(Check.PLAIN)

    def assignment(self, name: str) -> None:
        if self.take("["):
            self.evaluations.subscript(name, self.subscript())
        if not (self.take("=") or self.take("+=")):
            self.word()
        elif self.take("("):
            self.array(name)
        else:
            self.evaluations.assign(name, self.word())

    def array(self, name: str) -> None:
        elements = []
        while self.skip_space() and not self.take(")"):
            if self.match(_ELEMENT_SUBSCRIPT) and self.take("["):
                self.evaluations.subscript(name, self.subscript())
            elements.append(self.word_or_operator())
        self.evaluations.array(name, elements)

    def conditional(self) -> None:
        words = []
        while self.skip_space():
            start = self.position
            words.append(self.word_or_operator())
            if self.text[start : self.position] == "]]":
                break
        self.evaluations.conditional(words)

    def skip_space(self) -> bool:
        """Skip blanks, line breaks and comments. Returns whether any text is left."""
        while True:
            if self.take("\n"):
                self.heredoc_bodies()
            elif self.peek() == "#" and self.text[self.position - 1] in " \t\n":
                self.comment()
            elif not self.match(_BLANKS):
                return bool(self.peek())

    def comment(self) -> None:
        self.literal(Word(), until="\n", quoting=Quoting.COMMENT)
        self.position -= 1

    def word_or_operator(self) -> Word:
        start = self.position
        word = self.word()
        self.position = max(self.position, start + 1)
        return word

    def word(self) -> Word:
        word = Word()
        while char := self.peek():
            if self.take("<(") or self.take(">(") or self.take_pattern_group(word):
                self.substitution(word)
            elif char == "(" and (array := _ARRAY_START.fullmatch(word.text)):
                self.position += 1
                self.array(array[1])
            elif char in _WORD_ENDS:
                break
            elif char == MARKER:
                word.add_value(self.site(Quoting.WORD if self.stands_alone() else Quoting.BARE))
            else:
                self.unquoted(word)
        return word

    def take_pattern_group(self, word: Word) -> bool:
        """Take the parenthesis of an extended glob such as `@(a|b)`, which continues the word."""
        return word.text.endswith(("@", "*", "+", "?")) and self.take("(")

    def unquoted(self, word: Word) -> None:
        if self.take("$'"):
            self.literal(word, until="'", quoting=Quoting.ANSI)
        elif self.take("'"):
            self.literal(word, until="'", quoting=Quoting.SINGLE)
        elif self.take('"') or self.take('$"'):
            self.double_quoted(word)
        else:
            self.expansion(word, Quoting.BARE)

    def double_quoted(self, word: Word) -> None:
        while self.peek() and not self.take('"'):
            if self.peek() == "`":
                self.backticks(word, escapable='$`\\"')
            else:
                self.expansion(word, Quoting.DOUBLE)

    def expansion(self, word: Word, quoting: Quoting) -> None:
        """Read one character, or the whole substitution that it opens."""
        char = self.peek()
        if char == MARKER:
            word.add_value(self.site(quoting))
        elif char not in "\\$`":
            word.text += char
            self.position += 1
        elif self.text.startswith(("\\" + MARKER, "$" + MARKER), self.position):
            self.position += 1
            word.add_value(self.site(Quoting.ESCAPED))
        elif self.take("\\"):
            self.escaped(word, quoting)
        elif char == "`":
            self.backticks(word, escapable="$`\\")
        else:
            self.dollar(word, quoting)

    def escaped(self, word: Word, quoting: Quoting) -> None:
        char = self.peek()
        self.position += 1
        if quoting is Quoting.DOUBLE and char not in '$`"\\\n':
            word.text += "\\"
        if char != "\n":
            word.text += char

    def dollar(self, word: Word, quoting: Quoting) -> None:
        if self.take("$(("):
            self.arithmetic("(", ")", depth=2)
            word.text += "0"
        elif self.take("$["):
            self.arithmetic("[", "]")
            word.text += "0"
        elif self.take("$("):
            self.substitution(word)
        elif self.take("${"):
            self.parameter(word, quoting)
        elif self.take("$$"):
            word.text += "0"
        else:
            word.text += "$"
            self.position += 1

    def substitution(self, word: Word) -> None:
        before = len(self.sites)
        self.commands(in_parentheses=True)
        word.add_expansion(self.sites[before:])

    def backticks(self, word: Word, escapable: str) -> None:
        """The shell finds the closing backtick, removes one level of backslashes, then parses."""
        backticks = self.match(_BACKTICKS)
        assert backticks, "the scanner is at a backtick"
        code = re.sub(rf"\\([{re.escape(escapable)}])", r"\1", backticks[1])
        sites = _scan(code, self.evaluations)
        self.sites += sites
        word.add_expansion(sites)

    def parameter(self, word: Word, outer: Quoting) -> None:
        parameter = self.match(_PARAMETER)
        assert parameter, "the pattern matches the empty string"
        prefix, name = parameter.groups()
        if self.peek() == MARKER:
            word.add_value(self.site(Quoting.PARAMETER))
        before = len(self.sites)
        if self.take("["):
            self.evaluations.subscript(name, self.subscript())
        elif prefix == "!" or self.text.startswith("@P", self.position):
            self.evaluations.evaluates(name)
        if operator := self.match(_DEFAULT_OPERATOR):
            default = self.parameter_argument(has_single_quotes=outer is not Quoting.DOUBLE)
            if operator[0].endswith("="):
                self.evaluations.assign(name, default)
            word.add_expansion([], name)
            word.extend(default)
            return
        if self.take(":"):
            self.arithmetic("{", "}")
        else:
            self.parameter_argument(has_single_quotes=True)
        word.add_expansion(self.sites[before:], "_" if prefix == "#" else name or "_")

    def parameter_argument(self, *, has_single_quotes: bool) -> Word:
        word = Word()
        while self.peek() and not self.take("}"):
            if has_single_quotes or not self.take("'"):
                self.unquoted(word)
        return word

    def subscript(self) -> Word:
        word, depth = Word(), 1
        while char := self.peek():
            depth += (char == "[") - (char == "]")
            if not depth:
                self.position += 1
                break
            self.unquoted(word)
        return word

    def arithmetic(self, opener: str, closer: str, depth: int = 1) -> None:
        word = Word()
        while depth and (char := self.peek()):
            depth += (char == opener) - (char == closer)
            if self.take('"'):
                self.double_quoted(word)
            else:
                self.expansion(word, Quoting.DOUBLE)
        self.evaluations.arithmetic(word)

    def literal(self, word: Word, until: str, quoting: Quoting) -> None:
        while (char := self.peek()) and char != until:
            escapes = char == "\\" and quoting is Quoting.ANSI
            if escapes:
                self.position += 1
            if self.peek() == MARKER:
                word.add_value(self.site(Quoting.ESCAPED if escapes else quoting))
            else:
                word.text += self.peek()
                self.position += 1
        self.position += 1

    def heredoc_operator(self, operator: re.Match[str]) -> None:
        word = operator[2]
        self.unusable_sites(word, Quoting.DELIMITER)
        delimiter = re.sub(r"""['"\\]""", "", word)
        self.heredocs.append(_Heredoc(delimiter, delimiter != word, bool(operator[1])))

    def heredoc_bodies(self) -> None:
        heredocs, self.heredocs = self.heredocs, []
        for delimiter, quoted, strips_tabs in heredocs:
            indent = r"\t*" if strips_tabs else ""
            closing = re.compile(rf"^{indent}{re.escape(delimiter)}$|\Z", re.MULTILINE)
            end = closing.search(self.text, min(self.position, len(self.text)))
            assert end, "the pattern matches the end of any text"
            body = self.text[self.position : end.start()]
            if quoted:
                self.unusable_sites(body, Quoting.QUOTED_HEREDOC)
            else:
                scanner = _Scanner(body, self.evaluations)
                while scanner.peek():
                    scanner.expansion(Word(), Quoting.DOUBLE)
                self.sites += scanner.sites
            self.unusable_sites(end[0], Quoting.DELIMITER)
            self.position = end.end() + 1

    def stands_alone(self) -> bool:
        """Whether the template at this position is a whole word, and no redirection's target."""
        before, after = self.text[: self.position], self.text[self.position + 1 : self.position + 2]
        redirected = before.rstrip(" \t").endswith(("<", ">", ">&", ">|"))
        ends = _WORD_ENDS + "`"
        return before[-1:] in ends and after in ends and not redirected

    def site(self, quoting: Quoting) -> Site:
        self.sites.append(Site(quoting))
        self.position += 1
        return self.sites[-1]

    def unusable_sites(self, text: str, quoting: Quoting) -> None:
        self.sites += [Site(quoting) for _ in range(text.count(MARKER))]

    def peek(self) -> str:
        return self.text[self.position : self.position + 1]

    def take(self, token: str) -> bool:
        if not self.text.startswith(token, self.position):
            return False
        self.position += len(token)
        return True

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match


def _opens_body(words: list[Word], word: Word) -> bool:
    """Whether the word opens a body with no `;` before it, as in `function f {` or `for x do`."""
    if word.text == "{":
        return words[0].text in ("function", "coproc")
    return word.text == "do" and words[0].text in ("for", "select")
