"""Against a real Kubernetes, as a service account that has only the documented Role."""

import json
import os
import shutil
import subprocess
import uuid

import pytest

from tests.support.project import ROOT, wait_until

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(
        not ({"KUBECONFIG", "CLUSTER_IMAGE"} <= os.environ.keys() and shutil.which("kubectl")),
        reason="needs kubectl, a cluster in KUBECONFIG, and an image with sh in CLUSTER_IMAGE",
    ),
]


class Namespace:
    def __init__(self):
        self.name = f"ci-parallel-test-{uuid.uuid4().hex[:8]}"
        self.kubectl("create", "namespace", self.name)
        self.kubectl("apply", "-f", ROOT / "examples/kubernetes/role.yml")
        self.kubectl("create", "serviceaccount", "ci")
        self.kubectl(
            "create", "rolebinding", "ci", "--role=ci-parallel", f"--serviceaccount={self.name}:ci"
        )
        self.config = json.loads(
            self.kubectl("config", "view", "--minify", "--flatten", "-o", "json")
        )
        self.config["users"][0]["user"] = {"token": self.kubectl("create", "token", "ci").strip()}
        self.config["contexts"][0]["context"]["namespace"] = self.name
        wait_until(lambda: "default" in self.kubectl("get", "serviceaccounts"))

    def kubectl(self, *arguments):
        return subprocess.run(
            ["kubectl", "-n", self.name, *arguments], capture_output=True, text=True, check=True
        ).stdout

    def everything(self):
        return self.kubectl("get", "jobs,pods,secrets", "-o", "name").split()


@pytest.fixture(scope="module")
def shared_namespace():
    namespace = Namespace()
    yield namespace
    namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture
def namespace(shared_namespace, project):
    project.env["KUBECONFIG"] = str(project.write("kubeconfig", shared_namespace.config))
    project.env["MY_TOKEN"] = "very-secret-$(HOME)"
    yield shared_namespace
    assert shared_namespace.everything() == []


def runner(**settings):
    return {"type": "kubernetes", "image": os.environ["CLUSTER_IMAGE"], **settings}


def plan_for(*steps, **settings):
    return {
        "runners": {"pods": runner(**settings)},
        "defaults": {"runner": "pods"},
        "steps": list(steps),
    }


def printed(project, log, text="up"):
    path = project / f"ci-parallel-results/logs/{log}.log"
    wait_until(lambda: path.exists() and text in path.read_text(), 90)


def test_24_items_come_back_in_order_with_at_most_8_jobs_alive(project, namespace):
    watch = [
        "kubectl",
        "-n",
        namespace.name,
        "get",
        "jobs",
        "--watch",
        "--output-watch-events",
        "--no-headers",
    ]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
        ran = project.run(
            plan_for({"for_each": {"range": 24}, "max_parallel": 8, "run": "echo {{ item }}"})
        )
        watcher.terminate()
        changes = [{"ADDED": 1, "DELETED": -1}.get(line.split()[0], 0) for line in watcher.stdout]
    assert ran.only["output"] == [str(n) for n in range(24)], ran
    assert max(sum(changes[:end]) for end in range(len(changes))) == 8


def test_a_pod_gives_the_same_result_as_a_local_job(project, namespace):
    script = """
        printf '%s|' {{ item }} "$V"; printf 'one\\n\\n two' >&2
        printf 'n=1\\nt<<E\\na\\nE\\n' >> "$GITHUB_OUTPUT"
        sleep 600 &
    """
    jobs = [
        {"for_each": ["$(V) $$ '\n", "x" * 200_000], "env": {"V": "$(HOME) $$"}, "run": script},
        {
            "run": ["sh", "-c", 'printf "%s " "$0"; cat; pwd', "$(V)$$"],
            "stdin": "in\n",
            "working_directory": "/tmp",
        },
        {"run": "echo '[1]'; exit 3", "tolerate": 1},
    ]
    fields = ("status", "attempts", "response", "stderr", "exit_code", "output", "outputs", "error")

    def results(plan):
        project.run(plan)
        events = map(
            json.loads, (project / "ci-parallel-results/turn-log.jsonl").read_text().splitlines()
        )
        return {
            event["key"]: [event[name] for name in fields] for event in events if "request" in event
        }

    assert results(plan_for({"parallel": jobs})) == results([{"parallel": jobs}])


def test_a_signal_leaves_nothing_and_secrets_stay_out_of_the_spec(project, namespace):
    script = "trap 'echo bye; exit' TERM; echo up ${#T} {{ env.MY_TOKEN }}; sleep 600 & wait"
    jobs = [
        {"id": "a", "env": {"T": "{{ env.MY_TOKEN }}"}, "run": script},
        {"id": "b", "run": ["sh", "-c", "echo up ${#0}; sleep 600", "{{ env.MY_TOKEN }}"]},
    ]
    pod = {
        "containers": [{"env": [{"name": "EXTRA", "value": "1"}]}],
        "automountServiceAccountToken": False,
    }
    process = project.launch(plan_for({"id": "p", "parallel": jobs}, pod=pod))
    printed(project, "p.a", "up 19 ***")
    printed(project, "p.b", "up 19")
    specs = namespace.kubectl("get", "jobs,pods", "-o", "json")
    owners = namespace.kubectl(
        "get", "secrets", "-o", "jsonpath={.items[*].metadata.ownerReferences[*].kind}"
    )
    assert (
        "very-secret" in specs,
        "EXTRA" in specs,
        "ttlSecondsAfterFinished" in specs,
        owners,
    ) == (False, True, True, "Job Job")
    process.terminate()
    assert project.finish(process).code == 143
    wait_until(lambda: not namespace.everything())


def test_fail_fast_leaves_nothing(project, namespace):
    step = {
        "for_each": [600, 600, 1],
        "env": {"T": "{{ env.MY_TOKEN }}"},
        "run": "sleep {{ item }}; exit 3",
    }
    assert project.run(plan_for(step)).results["counts"] == {
        "completed": 0,
        "failed": 1,
        "cancelled": 2,
        "skipped": 0,
    }


def test_a_pod_that_is_deleted_is_started_again(project, namespace):
    process = project.launch(plan_for({"id": "a", "run": "echo up; sleep 4; echo done"}))
    printed(project, "a")
    namespace.kubectl("delete", "pods", "--all", "--wait=false")
    ran = project.finish(process)
    assert (ran.only["response"], ran.only["attempts"], ran.results["counts"]["completed"]) == (
        "up\ndone",
        2,
        1,
    )


def test_the_clusters_troubles_are_told_apart(project, namespace):
    config = json.loads(json.dumps(namespace.config))
    config["users"][0]["user"]["token"] = "wrong-token"
    troubles = {
        "IMAGE_PULL": runner(
            image="test.invalid/absent:1", pod={"containers": [{"imagePullPolicy": "Never"}]}
        ),
        "UNSCHEDULABLE": runner(resources={"requests": {"cpu": "9999"}}, pending_timeout=2),
        "START_FAILED": runner(pod={"serviceAccountName": "absent"}, pending_timeout=2),
        "AUTH": runner(kubeconfig=str(project.write("wrong", config))),
    }
    runners = {**troubles, "elsewhere": runner(namespace="default")}
    jobs = [{"runner": name, "run": "true"} for name in runners]
    ran = project.run(
        {
            "runners": runners,
            "steps": [{"parallel": jobs, "max_parallel": 8, "failure_mode": "continue_on_error"}],
        }
    )
    assert [failure["code"] for failure in ran.results["failures"]] == [*troubles, "AUTH"], ran
    assert "grant the Role" in ran.results["failures"][-1]["message"]


def test_a_pipeline_in_a_pod_fails_if_its_first_command_does(project, namespace):
    ran = project.run(plan_for({"run": "(exit 3) | cat"}))
    assert (ran.code, "pipefail" in ran.error) == (1, True)
