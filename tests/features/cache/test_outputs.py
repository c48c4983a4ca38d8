"""What is stored, what is refused, and what a damaged cache can do."""

import json
import os
import shutil
import signal
import time
import zipfile

import pytest

from ci_parallel import UsageError
from tests.support.caching import BUILD, entries, executed, job, state_of
from tests.support.project import wait_until
from tests.support.virtual import load

TOKEN = {"A_TOKEN": "hunter2hunter2"}


@pytest.fixture(autouse=True)
def _sources(project):
    project.write("src/a", "one\n")


def test_a_hit_makes_the_outputs_exactly_what_they_were(project):
    script = r"""
        mkdir -p dist/empty dist/d; cd dist; echo x > d/run; chmod 755 d/run; chmod 555 d
        ln -s d/run link; echo y > .hidden; echo z > "$(printf 'caf\351')"
    """
    project.write(".gitignore", "dist\n")
    project.commit()
    project.run([job(script)])
    before = state_of(project.path)
    (project / "dist/link").unlink()
    (project / "dist/link").mkdir()
    project.write("dist/.hidden", "altered")
    (project / "dist/empty").rmdir()
    assert (executed(project.run([job(script)])), state_of(project.path)) == ([], before)


def test_a_file_that_is_right_already_is_left_alone(project):
    project.run([job()])
    before = (project / "dist/all").stat()
    project.run([job()])
    assert (project / "dist/all").stat().st_ctime_ns == before.st_ctime_ns


def test_a_hit_removes_only_what_the_patterns_match(project):
    project.write(".gitignore", "*.js\ndist\n")
    project.commit()
    kept = [project.write(name, "mine") for name in ("src/b.ts", "dist/keep/x")]
    outputs = ["src/*.js", "dist", "!dist/keep"]
    plan = [job("touch src/b.js dist/new", "src/*.ts", outputs)]
    project.run(plan)
    project.run([job("touch src/b.js src/old.js dist/new", "src/*.ts", outputs)])
    stale = project / "src/old.js"
    assert executed(project.run(plan)) == []
    assert [path.exists() for path in (*kept, stale)] == [True, True, False]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"inputs": ["src", "scr/**"]}, "the input 'scr/**' matches no file"),
        ({"inputs": "{{ [] }}"}, "`inputs` is empty"),
        ({"outputs": ["dist", "out"]}, "the output 'out' was not made"),
        ({"outputs": "src"}, "src/a is both an input and an output"),
        ({"inputs": "**"}, 'add "!dist" to `inputs`'),
        ({"outputs": "{{ '../x' }}"}, "outside the workspace"),
        ({"outputs": "{{ '' }}"}, "`outputs` cannot take"),
        ({"outputs": "src/{{ '' }}"}, "a name is empty"),
        ({"outputs": "src/x/{{ '..' }}"}, "outside the workspace"),
        ({"outputs": "linked/a"}, "behind the link linked"),
    ],
)
def test_a_wrong_declaration_fails_the_job_and_loses_nothing(project, keys, said):
    (project / "linked").symlink_to("src")
    ran = project.run([job(**keys)])
    assert (ran.code, said in ran.error, entries(project)) == (1, True, [])
    assert (project / "src/a").exists()


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("{run: a, cache: {inputs: a}}", "outputs"),
        ("{run: a, cache: {inputs: [], outputs: []}}", "'inputs' is empty"),
        ("{run: a, cache: {inputs: a, outputs: [/tmp/x]}}", "outside the workspace"),
        ("{run: a, cache: {inputs: a, outputs: ['{a,..}/b']}}", "outside the workspace"),
        ("{run: a, cache: {inputs: a, outputs: .}}", "the whole workspace"),
        ("{run: a, cache: {inputs: a, outputs: .git/hooks}}", "git's own"),
        ("{run: a, reuse: true, cache: {inputs: a, outputs: []}}", "remove `reuse`"),
        ("{run: a, rounds: 2, cache: {inputs: a, outputs: []}}", "remove `rounds`"),
        ("{run: a, runner: k, cache: {inputs: a, outputs: []}}", "on this machine"),
        ("{http: 'http://a', cache: {inputs: a, outputs: []}}", "run"),
    ],
)
def test_the_loader_refuses(step, said):
    with pytest.raises(UsageError, match=said):
        load(f"{{runners: {{k: {{type: kubernetes, image: i}}}}, steps: [{step}]}}")


def test_a_dry_run_checks_the_templates_and_touches_nothing(project):
    project.write("dist/x", "")
    assert project.run([job(for_each=[{}], outputs="{{ item.out }}")], "--dry-run").code == 2
    assert project.run([job()], "--dry-run").code == 0
    assert sorted(os.listdir(project.path)) == ["dist", "plan.yml", "src"]


@pytest.mark.parametrize(("outputs", "code"), [(["site"], 1), (["site", "!site/.git"], 0)])
def test_a_repository_among_the_outputs_is_never_removed(project, outputs, code):
    head = project.write("site/.git/HEAD", "mine")
    assert (project.run([job("touch site/index", outputs=outputs)]).code, head.exists()) == (
        code,
        True,
    )


@pytest.mark.parametrize("name", ["[id]", "!d", "?", "{d,e}"])
def test_a_value_is_a_name_and_no_pattern(project, name):
    mine = project.write("d.js", "mine")
    script = "cp ./{{ item }}.ts ./{{ item }}.js"
    plan = [job(script, ["src", "{{ item }}.ts"], "{{ item }}.js", for_each=[name])]
    for text in "12":
        project.write(f"{name}.ts", text)
        project.run(plan)
    assert ((project / f"{name}.js").read_text(), mine.exists()) == ("2", True)


def test_two_jobs_cannot_share_an_output(project):
    ran = project.run(
        [job("mkdir -p dist; touch dist/{{ item }}", for_each=[1, 2], max_parallel=1)]
    )
    assert ("dist/1 is also an output of a[0]" in ran.error, os.listdir(project / "dist")) == (
        True,
        ["1"],
    )


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo $A_TOKEN", "its result holds a secret"),
        ("echo $A_TOKEN >&2", "its result holds a secret"),
        ("echo v=$A_TOKEN >> $GITHUB_OUTPUT", "its result holds a secret"),
        ("(head -c 262140 /dev/zero; echo $A_TOKEN) > dist/x", "dist/x holds a secret"),
        ("touch dist/$A_TOKEN", "the name of an output holds a secret"),
        ("ln -s ../.. dist/x", "leaves the workspace"),
        ("mkfifo dist/x", "no file, directory or link"),
        ("sleep 60 &", "left a process running"),
        ("head -c 2000000 /dev/zero > dist/x", "larger than the whole cache"),
    ],
)
def test_what_passes_but_is_not_stored(project, script, said):
    ran = project.run([job(f"mkdir dist; {script}")], "--cache-size", "1M", env=TOKEN)
    assert (ran.code, said in ran.stderr, entries(project)) == (0, True, [])


def test_a_secret_in_env_is_in_no_entry(project):
    project.run([job(variables=["A_TOKEN"], env={"B": "{{ env.A_TOKEN }}"})], env=TOKEN)
    assert b"hunter2" not in entries(project)[0].read_bytes()


@pytest.mark.parametrize(
    "keys",
    [
        {"run": "mkdir dist; false"},
        {"assert": "result.response == 'other'"},
        {"on_result": [{"contains": "built", "action": "abort_pipeline"}]},
    ],
)
def test_a_job_that_fails_is_not_stored(project, keys):
    ran = project.run([job() | keys])
    assert (ran.code, entries(project), list(project.path.glob("*/v1/drafts/*"))) == (1, [], [])


def test_a_hit_that_fails_a_new_assertion_gets_a_real_try(project):
    step = job("echo $SAYS", outputs=[], variables=["!SAYS"])
    project.run([step], env={"SAYS": "old"})
    step |= {"assert": "result.response == 'new'"}
    assert project.run([step], env={"SAYS": "new"})["a"]["response"] == "new"


@pytest.mark.parametrize(("start", "is_stored"), [("rm -rf dist", True), ("true", False)])
def test_the_leftovers_of_a_failed_try_are_never_stored(project, start, is_stored):
    fails_once = "test -e once || { touch once dist/half; echo bad; exit 1; }"
    plan = [job(f"{start}; mkdir -p dist; {fails_once}; echo good", retries=1)]
    assert (project.run(plan).code, len(entries(project))) == (0, is_stored)
    shutil.rmtree(project / "dist")
    ran = project.run(plan)
    assert os.listdir(project / "dist") == []
    assert (ran.directory / "logs/a.log").read_text() == "good\n"


def test_a_damaged_entry_replaces_no_file(project):
    plan = [job('test -z "$FAILS"; ' + BUILD, variables=["!FAILS"])]
    project.run(plan)
    (entry,) = entries(project)
    entry.write_bytes(entry.read_bytes().replace(b"one\n", b"bad\n"))
    for text in ("two\n", "one\n"):
        project.write("src/a", text)
        ran = project.run(plan, env={"FAILS": "1" * (text == "one\n")})
    assert ran["a"]["cache_miss"] == "its entry is damaged"
    assert (project / "dist/all").read_text() == "two\n"


def test_the_least_recently_used_entry_goes_first(project):
    def is_cached(text):
        project.write("src/a", text * 400_000)
        return project.run([job()], "--cache-size", "1M")["a"].get("cached", False)

    assert [is_cached(text) for text in "xyxzxy"] == [False, False, True, False, True, False]


def test_a_size_needs_a_unit(project):
    assert "such as 500M" in project.run([job()], "--cache-size", "500").stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[40:],
        lambda data: data.replace(b"one\n", b"two\n"),
        lambda data: data.replace(b"built", b"wrong"),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(project, damage):
    project.run([job()])
    (entry,) = entries(project)
    entry.write_bytes(damage(entry.read_bytes()))
    shutil.rmtree(project / "dist")
    assert project.run([job()])["a"]["cache_miss"].startswith("its entry")
    assert (executed(project.run([job()])), (project / "dist/all").read_text()) == ([], "one\n")


@pytest.mark.parametrize(
    "files",
    [
        [["dist/../../escaped", "file", 0o644, ""]],
        [["PARENT/escaped", "file", 0o644, ""]],
        [["src/escaped", "file", 0o644, ""]],
        [["dist", "link", 0, ".."], ["dist/escaped", "file", 0o644, ""]],
        [["dist", "link", 0, "src"], ["dist", "directory", 0o700, ""]],
        [["dist/x", "link", 0, "../.."]],
        [["dist/x", "link", 0, ".."], ["dist/y", "link", 0, "x/.."]],
        [[7]],
        [],
    ],
)
def test_an_entry_that_reaches_outside_the_outputs_is_a_miss(project, files):
    project.run([job()])
    before, (entry,) = state_of(project.path.parent), entries(project)
    with zipfile.ZipFile(entry) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | {"0": b"x"}
    description = json.dumps(json.loads(members["entry.json"]) | {"files": files})
    members["entry.json"] = description.replace("PARENT", str(project.path.parent))
    with zipfile.ZipFile(entry, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    assert (executed(project.run([job()])), state_of(project.path.parent)) == (["a"], before)


@pytest.mark.parametrize(
    ("outputs", "link"), [("dist", "dist"), ("d*/all", "dist"), ("dist", "dist/all")]
)
def test_restoring_never_writes_through_a_link_in_the_workspace(project, outputs, link):
    project.write(".gitignore", "dist\n")
    project.commit()
    project.run([job("test ! -L dist; " + BUILD, outputs=outputs)])
    outside = project.write("../outside/all", "mine")
    shutil.rmtree(project / "dist")
    (project / link).parent.mkdir(exist_ok=True)
    (project / link).symlink_to(outside if "all" in link else outside.parent)
    project.cli("run", "plan.yml")
    assert outside.read_text() == "mine"


LARGE = job("mkdir dist; for n in $(seq 40); do head -c 1000000 /dev/zero > dist/$n; done")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_ended_while_storing_leaves_no_half_entry(project, number):
    process = project.launch([LARGE])
    wait_until(lambda: list(project.path.glob("*/v1/drafts/*")) or process.poll() is not None)
    process.send_signal(number)
    project.finish(process)
    shutil.rmtree(project / "dist")
    for draft in project.path.glob("*/v1/drafts/*"):
        os.utime(draft, (0, time.time() - 7200))
    ran = project.run([LARGE])
    assert (ran.code, "cache_miss" in ran["a"], len(os.listdir(project / "dist"))) == (0, False, 40)
    assert list(project.path.glob("*/v1/drafts/*")) == []


def test_two_runs_at_once_in_one_workspace_store_a_whole_entry(project):
    project.write("plan.yml", [job("mkdir dist; touch dist/1; sleep 0.5; touch dist/2")])
    runs = [project.start("run", "plan.yml", "--output-dir", name) for name in "xy"]
    assert [project.finish(one).code for one in runs] == [0, 0]
    shutil.rmtree(project / "dist")
    assert executed(project.cli("run", "plan.yml")) == []
    assert sorted(os.listdir(project / "dist")) == ["1", "2"]


# A limit on the size of files gives the same write errors as a full disk.
FULL_DISK = {"prefix": ["sh", "-c", 'ulimit -S -f 1000; exec "$@"', "sh"]}
FILLS = "ulimit -S -f unlimited; head -c 2000000 /dev/zero > dist"


def test_on_a_full_disk_the_job_passes_and_nothing_is_stored(project):
    ran = project.run([job(FILLS)], **FULL_DISK)
    assert (ran.code, "is not stored" in ran.stderr, entries(project)) == (0, True, [])
    assert list(project.path.glob("*/v1/drafts/*")) == []


def test_on_a_full_disk_an_entry_is_a_miss(project):
    project.run([job(FILLS)])
    (project / "dist").unlink()
    ran = project.run([job(FILLS)], **FULL_DISK)
    assert ran["a"]["cache_miss"] == "its entry cannot be restored: file too large"
    assert (project / "dist").stat().st_size == 2_000_000


def test_a_cache_directory_that_cannot_be_made_is_a_warning(project):
    ran = project.run([job()], "--cache-dir", "plan.yml")
    assert (ran.code, "not a directory" in ran.stderr) == (0, True)
