"""Secrets that are printed in part or come from `.env`, and what a masked answer is told."""

import json
import os
import sys

import pytest

from tests.e2e.test_late_secrets import MASK_IT, RESUME, VALUE, files_with, with_model
from tests.support.server import completion

RANDOM = "Zq6xLeakF77aB3dE5fG7hJ9"


@pytest.mark.parametrize(
    ("value", "printed", "stored"),
    [
        (f"http://chat.test/in/T01/{RANDOM}", f"POST /in/T01/{RANDOM}", "POST /in/T01/***"),
        (f"http://chat.test/?v=2024-02-15&code={RANDOM}", f"2024-02-15 {RANDOM}", "2024-02-15 ***"),
        ("Server=db;User Id=app;Password=my_own_word;", "app my_own_word", "app ***"),
        ("host=db password='two words' user=a", "two words", "***"),
        ("postgres://app:Zq11x/Leak#K77@db/orders", "orders Zq11x/Leak#K77", "orders ***"),
        (
            json.dumps({"region": "eu-west-1", "db": {"password": "open-sesame"}, "k": [RANDOM]}),
            f"eu-west-1 open-sesame {RANDOM}",
            "eu-west-1 *** ***",
        ),
    ],
)
def test_a_part_of_a_secret_is_masked_alone(project, value, printed, stored):
    project.write("printed", printed)
    ran = project.run({"secrets": ["THING"], "steps": ["cat printed"]}, env={"THING": value})
    assert ran.only["response"] == stored


SHORTENING_TESTS = """
import pathlib, unittest
token = pathlib.Path("value").read_text()
def test_a(): assert token == "x"
def test_b(): assert token is None
def test_c(): unittest.TestCase().assertEqual("=" * 20 + token, "x" * 100)
"""


@pytest.mark.parametrize("is_late", [False, True])
def test_a_secret_that_pytest_or_unittest_shortens_is_not_stored(project, is_late):
    token = "Zq81Lm4Xv7Rt2Kp9Wd3Hs6Bn5Yc0Fg1Ja8Ue4Oi7"
    project.write("value", token)
    project.write("test_it.py", SHORTENING_TESTS)
    command = f"{sys.executable} -m pytest -q test_it.py --junitxml=report.xml"
    tests = {"run": command, "junit": "report.xml", "artifacts": "report.xml", "tolerate": 1}
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "80", "CI": "", "BUILD_NUMBER": ""}
    if is_late:
        ran = project.run([tests, MASK_IT], env=env)
    else:
        ran = project.run([tests], env={**env, "API_TOKEN": token})
    report = (project / "report.xml").read_text()
    assert f"{token[:12]}...{token[-13:]}" in report
    assert f"{token[:21]}[" in report
    assert "junit.xml" in files_with(ran.directory, "'***...***'")
    for run in (token[start : start + 6] for start in range(len(token) - 5)):
        assert files_with(ran.directory, run) == []
        assert is_late or run not in ran.stdout + ran.stderr


@pytest.mark.parametrize(
    "step",
    [
        {"run": "cat .env apps/web/.env.local"},
        {"run": "set -x; . ./.env; echo $API_TOKEN"},
        {"run": "true", "artifacts": ".env"},
        {"run": "mkdir -p a/b/c; echo MY_TOKEN=${V}2-c > a/b/c/.env", "artifacts": "a/b/c/.env"},
        {"run": "echo MY_TOKEN=${V}2-c | tee new.env"},
        {"worktree": {"copy": ".env"}, "run": "cat .env >> a.py"},
    ],
)
def test_the_secrets_of_an_env_file_are_not_stored(project, step):
    project.write(".gitignore", ".env*\n")
    project.write("a.py", "")
    project.commit()
    project.write(".env", 'DB_PASSWORD=hunter2hunter2xyz # mine\nexport API_TOKEN="hunter2 b"\n')
    project.write("apps/web/.env.local", "SESSION_SECRET='hunter2-a'\r\n")
    ran = project.run([step], env={"V": "hunter"})
    assert files_with(ran.directory, "hunter2") == []
    assert "the changes add a secret" in ran.stderr if "worktree" in step else ran.code == 0, ran


def test_the_settings_and_committed_samples_of_an_env_file_stay(project):
    project.write(".env.example", "DB_PASSWORD=change-me-1\n")
    project.commit()
    text = "DB_PASSWORD=change-me-1\nREGION=eu-west-1\nAPI_TOKEN=${OTHER_ONE}"
    project.write(".env", text)
    os.mkfifo(project / "pipe.env")
    assert project.run(["cat .env"]).only["response"] == text


def test_an_answer_with_a_setting_in_it_is_reused(project, serve):
    server = serve(lambda seen: completion("on pull_request"))
    for options in ((), RESUME):
        plan = with_model(server, {"prompt": "tell"})
        ran = project.run(plan, *options, env={"WEBHOOK_EVENT": "pull_request"})
        assert (len(server.seen), "masked" in ran.stderr) == (1, False)


@pytest.mark.parametrize(
    ("steps", "env", "source"),
    [
        ([], {"MY_TOKEN": VALUE}, "the secret in MY_TOKEN"),
        ([{"run": "cat page"}], {}, "what looks like a URL's password"),
        ([MASK_IT], {}, "a value from ::add-mask::"),
    ],
)
@pytest.mark.parametrize("padding", [0, 600_000])
def test_a_run_says_which_answer_resume_will_ask_for_again(
    project, serve, steps, env, source, padding
):
    project.write("value", VALUE)
    project.write("page", f"postgres://app:{VALUE}@localhost/db")
    server = serve(lambda seen: completion(" ".join(["x" * padding, VALUE, "x" * padding])))
    ran = project.run(with_model(server, {"id": "ask", "prompt": "tell"}, *steps), env=env)
    assert f"ask: the answer holds {source}, which is masked" in ran.stderr
    # The reply has been printed by the time that a later step makes the secret known.
    assert VALUE not in ran.stderr.rpartition("started   step_2")[2]
