import pytest

from ci_parallel.system.environment import significant_variables
from ci_parallel.system.redaction import Secrets


def significant(environ, script="make"):
    secrets = Secrets()
    secrets.add_from(environ)
    return significant_variables(environ, script, secrets)


@pytest.mark.parametrize(
    "name", ["API_URL", "PATH", "CI", "LANG", "ImageVersion", "GITHUB_PAGES", "TERMS", "RUNNER_OS"]
)
def test_a_variable_counts_unless_it_is_known_to_be_volatile(name):
    assert significant({name: "a"}) == {name: "a"}


@pytest.mark.parametrize(
    "name", ["GITHUB_SHA", "GITHUB_RUN_ID", "INVOCATION_ID", "HOSTNAME", "TMUX_PANE", "SSH_TTY"]
)
def test_a_volatile_variable_counts_only_if_the_script_names_it(name):
    assert significant({name: "a"}, f"echo $MY_{name} ${name}2") == {}
    assert significant({name: "a"}, f'echo "${{{name}:-none}}"') == {name: "a"}


def test_a_variable_that_the_job_does_not_inherit_never_counts():
    environ = {"GITHUB_OUTPUT": "/tmp/set_output_1", "PWD": "/a", "_": "/bin/make"}
    assert significant(environ, 'for _ in 1; do echo "at=$PWD" >>"$GITHUB_OUTPUT"; done') == {}


def test_a_secret_counts_by_its_presence_and_not_by_its_value():
    first, second = ({"NPM_TOKEN": value} for value in ("Zk81mQ0pLx7w", "Hq27vB5nRt3c"))
    assert significant(first, "echo $NPM_TOKEN") == significant(second) == {"NPM_TOKEN": "***"}
