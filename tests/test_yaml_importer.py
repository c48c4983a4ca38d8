"""The command's PyYAML behaves as usual, although its patterns are compiled late."""

import subprocess
import sys

import pytest


def printed(code):
    start = "from ci_parallel import _yaml_importer; _yaml_importer.install(); import re, yaml\n"
    return subprocess.check_output([sys.executable, "-c", start + code], text=True).strip()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("isinstance(yaml.reader.Reader.NON_PRINTABLE, re.Pattern)", "False"),
        ("isinstance(re.compile('a'), re.Pattern)", "True"),
        ("yaml.safe_load('[1, 1.5, no, ~, a]')", "[1, 1.5, False, None, 'a']"),
        ("yaml.safe_load('2020-01-02').day", "2"),
        ("yaml.safe_dump(['1', 'no', 'a'], default_flow_style=True)", "['1', 'no', a]"),
    ],
)
def test_only_the_time_of_compiling_changes(expression, expected):
    assert printed(f"print({expression})") == expected


def test_a_control_character_is_still_rejected():
    code = "try: yaml.safe_load('a\\x01')\nexcept yaml.YAMLError as error: print(error.reason)"
    assert printed(code) == "special characters are not allowed"
