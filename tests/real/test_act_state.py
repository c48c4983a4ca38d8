"""What the actions keep between shards, attempts and runs: the example workflows, under act."""

import asyncio
import re
import shutil

import pytest
from junitparser import JUnitXml

from tests.support import suites
from tests.support.act import NEEDS_ACT, Act
from tests.support.project import ROOT

pytestmark = NEEDS_ACT
# The host action needs node, which the stand-in for GitHub's Ubuntu lacks.
ON_THIS_MACHINE = "--platform=ubuntu-latest=-self-hosted"
with_both_actions = pytest.mark.parametrize("action", ["./host", "./"])


def run_example(project, name, action, *options, **settings):
    """Runs an example workflow with `action`. Each job gets a new machine, as on GitHub."""
    text = (ROOT / "examples/workflows" / name).read_text()
    text = re.sub(r"OWNER/ci-parallel(/host)?@v2", action, text)
    # There is no index to install from, so the suite brings its tools.
    text = re.sub(r"pip install .*", """'echo "$PWD/bin" >> "$GITHUB_PATH"'""", text)
    if action == "./host":
        options += (ON_THIS_MACHINE,)
    else:
        mounts = {suites.PACKAGES: suites.PACKAGES, project / "bin": "/usr/local/sbin"}
        volumes = " ".join(f"-v {source}:{target}:ro" for source, target in mounts.items())
        options += (f"--container-options={volumes}",)
    return Act(project, project.write("../example.yml", text), *options, **settings)


class Suite:
    """A pytest suite whose tests tell a server that they ran. Its reply decides how they end."""

    def __init__(self, project, serve):
        self.failing, self.seconds = None, {}
        self._server = serve(self._reply)
        suites.write_test_suite(project, self._server.url)

    async def _reply(self, seen):
        await asyncio.sleep(self.seconds.get(seen.path[1:], 0))
        return "fail" if seen.path[1:] == self.failing else "pass"

    def take_cases(self):
        """The tests that have run since the last call."""
        cases = sorted(path[1:] for path in self._server.paths)
        self._server.seen.clear()
        return cases


def batches_of_shards(act):
    """The files of each batch, by the number of its shard."""
    return {
        int(path.name[-1]): [batch["item"] for batch in results["steps"]["tests"]["results"]]
        for path, results in zip(act.artifacts, act.results, strict=True)
        if re.search(r"shard-\d$", path.name)
    }


def files_in_shards(act):
    return {number: sum(map(len, batches)) for number, batches in batches_of_shards(act).items()}


def shard_and_batch_of(file, act):
    shards = batches_of_shards(act)
    (found,) = [(number, batch) for number in shards for batch in shards[number] if file in batch]
    return found


def merged(act):
    (directory,) = [path for path in act.artifacts if "-merge-" in path.name]
    return directory


def cases_and_failures(act):
    report = JUnitXml.fromfile(str(merged(act) / "junit.xml"))
    # A job without a report, such as that of the coverage, is a case too.
    cases = [case for suite in report for case in suite if case.name != "coverage"]
    return sorted(case.name for case in cases), [case.name for case in cases if not case.is_passed]


def rerun_the_failed_shard(act, suite):
    """Does what "Re-run failed jobs" does, and checks that only the failed batch runs."""
    number, batch = shard_and_batch_of(f"tests/{suite.failing[:-1]}.py", act)
    assert len(batches_of_shards(act)[number]) > 1
    suite.failing = None
    act.run_again(f"--matrix=number:{number}")
    assert act.code == 0, act.log
    assert suite.take_cases() == [name for name in suites.CASES if f"tests/{name[:-1]}.py" in batch]
    assert cases_and_failures(act) == (suites.CASES, [])


@with_both_actions
def test_shards_merge_a_rerun_repeats_one_batch_and_the_next_run_is_balanced(
    project, serve, action
):
    suite = Suite(project, serve)
    suite.failing, suite.seconds = "test_e2", {"test_a1": 20}
    act = run_example(project, "shards.yml", action)
    assert (act.code, suite.take_cases()) == (1, suites.CASES), act.log
    assert cases_and_failures(act) == (suites.CASES, ["test_e2"])
    # act prints each job's summary into its log, with the job's name before the first line only.
    summary = re.search(r"/merge *\].* Summary - ((?:.|\n(?!\[))*)", act.log)
    assert summary, act.log
    assert "test_e2" in summary[1]
    assert files_in_shards(act) == {1: 4, 2: 4, 3: 4}

    rerun_the_failed_shard(act, suite)

    suite.seconds = {}
    act = run_example(project, "shards.yml", action)
    assert (act.code, suite.take_cases()) == (0, suites.CASES), act.log
    # How many files the slow one's shard gets depends on how long pytest takes to start.
    slowest, _ = shard_and_batch_of("tests/test_a.py", act)
    counts = files_in_shards(act)
    assert counts.pop(slowest) < min(counts.values()), act.log


@with_both_actions
def test_the_coverage_recipe_counts_the_batches_that_a_rerun_reuses(project, serve, action):
    suite = Suite(project, serve)
    project.write("examples/sharded-tests.yml", suites.coverage_recipe())
    suite.failing = "test_e2"
    act = run_example(project, "shards.yml", action)
    assert (act.code, suite.take_cases()) == (1, suites.CASES), act.log
    rerun_the_failed_shard(act, suite)
    report = (merged(act) / "artifacts/coverage.xml").read_text()
    assert f'lines-covered="{2 * len(suites.CASES) + 1}" line-rate="1"' in report


def test_the_monorepos_workflow_runs_only_what_a_push_affects(project):
    suites.write_monorepo(project)

    def cached_jobs():
        act = run_example(project, "monorepo.yml", "./host")
        assert act.code == 0, act.log
        (results,) = act.results
        return results.get("cached_count", 0)

    assert (cached_jobs(), cached_jobs()) == (0, 6)
    project.write("packages/site/src/site.js", "changed")
    assert cached_jobs() == 4


def test_the_container_keeps_the_task_cache(project, serve):
    server = serve(lambda seen: "built")
    project.write("source.txt", "text")
    project.write(".gitignore", "built.txt")
    cache = {"inputs": "source.txt", "outputs": "built.txt"}
    build = {"run": f"curl -s {server.url} > built.txt", "cache": cache}
    project.write("plan.yml", [build, {"run": "grep built built.txt"}])
    for _ in range(2):
        act = Act(project, "plain.yml")
        assert (act.code, len(server.seen)) == (0, 1), act.log


@with_both_actions
def test_the_translations_workflow_sends_no_prompt_for_an_unchanged_page(project, serve, action):
    def translate(seen):
        return {
            "content": [{"type": "text", "text": seen.prompt.upper()}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    model = serve(translate)
    shutil.copytree(ROOT / "examples", project / "examples")
    project.write("docs/a.md", "first")
    project.write("docs/b.md", "second")
    options = [f"--env=ANTHROPIC_BASE_URL={model.url}", "--secret=ANTHROPIC_API_KEY=the-key"]
    for _ in range(2):
        act = run_example(project, "translate.yml", action, *options, event="schedule")
        assert (act.code, len(model.seen)) == (0, 4), act.log
        (artifact,) = act.artifacts
        pages = sorted(artifact.glob("artifacts/translated/French/docs/*"))
        assert [page.read_text().strip() for page in pages] == ["FIRST", "SECOND"]


@pytest.mark.parametrize("action", ["host", "container"])
def test_our_own_workflows_checks_of_the_state_pass(project, action):
    shutil.copytree(ROOT / ".github", project / ".github")
    options = ["--job=restore-state", f"--matrix=action:{action}", "--input=fail-once=false"]
    if action == "host":
        options.append(ON_THIS_MACHINE)
    act = Act(project, project / ".github/workflows/ci.yml", *options, event="workflow_dispatch")
    assert (act.code, len(act.artifacts)) == (0, 10), act.log


def test_our_own_workflows_check_of_a_rerun_passes(project):
    shutil.copytree(ROOT / ".github", project / ".github")
    options = [
        "--job=save-state",
        "--matrix=action:host",
        "--input=fail-once=true",
        ON_THIS_MACHINE,
    ]
    act = Act(project, project / ".github/workflows/ci.yml", *options, event="workflow_dispatch")
    assert (act.code, "This is on purpose" in act.log) == (1, True), act.log
    act.run_again("--matrix=number:2")
    assert (act.code, "Success - Main A re-run repeats only" in act.log) == (0, True), act.log
