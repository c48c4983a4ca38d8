"""What the manual states about shards and remote jobs. A scripted API server plays the cluster."""

import asyncio
import base64
import json

import pytest

from tests.support.project import wait_until
from tests.support.server import in_turn, status

SHARDED = [{"id": "each", "for_each": [1, 2], "shard": True, "run": "echo {{ item }}"}]
PASSED = {
    "containerStatuses": [{"name": "job", "image": "i", "state": {"terminated": {"exitCode": 0}}}]
}
UNSCHEDULED = {
    "phase": "Pending",
    "conditions": [{"type": "PodScheduled", "status": "False", "message": "full"}],
}


def only_shard(project, plan):
    return project.run(plan, "--shard", "1/1", "--output-dir", "shard")


def test_merge_rejects_a_shard_of_another_plan(project):
    only_shard(project, SHARDED)
    project.write("plan.yml", [{**SHARDED[0], "run": "echo changed"}])
    assert project.cli("merge", "plan.yml", "shard").code == 2


def test_merge_takes_the_items_as_the_shards_recorded_them(project):
    items = project.write("items.txt", "a\nb\n")
    only_shard(project, [{**SHARDED[0], "for_each": {"file": "items.txt"}}])
    items.unlink()
    assert project.cli("merge", "plan.yml", "shard")["each"]["output"] == ["a", "b"]


def test_a_shard_runs_a_step_that_does_not_wait_for_its_loop(project):
    plan = [
        {**SHARDED[0], "async": True},
        {"id": "beside", "run": "true"},
        {"action": "join", "depends_on": "each"},
    ]
    assert only_shard(project, plan)["beside"]["status"] == "completed"


class Cluster:
    """Each Job's pod is in `state` at once."""

    def __init__(self):
        self.state, self.jobs, self.secrets, self.pods = PASSED, [], [], {}

    @property
    def pod(self):
        return self.jobs[0]["spec"]["template"]["spec"]

    @property
    def env(self):
        return {one["name"]: one.get("value") for one in self.pod["containers"][0]["env"]}

    def __call__(self, seen):
        name = seen.path.rpartition("/")[2]
        if name == "secrets":
            self.secrets.append(seen.json)
            return {}
        if seen.method == "POST":
            self.jobs.append(job := seen.json)
            metadata = {"name": job["metadata"]["name"], **job["spec"]["template"]["metadata"]}
            self.pods[metadata["name"]] = {"metadata": metadata, "spec": {}, "status": self.state}
            return {"metadata": {"uid": "the-job"}}
        if seen.method == "DELETE":
            return self.pods.pop(name, None) or status(404)
        if name == "log":
            return f"{self.pod['containers'][0]['command'][3]}B\n"
        if "watch" in seen.query:
            return json.dumps({"type": "ERROR", "object": {"code": 410}}) + "\n"
        items = list(self.pods.values()) if name == "pods" else []
        return {"metadata": {"resourceVersion": "1"}, "items": items}


def kubeconfig(server):
    return {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "clusters": [{"name": "c", "cluster": {"server": server.url}}],
        "users": [{"name": "u", "user": {"token": "made-up"}}],
    }


@pytest.fixture
def cluster(project, serve):
    project.write(".kube/config", kubeconfig(serve(cluster := Cluster())))
    return cluster


def pods(**settings):
    return {"type": "kubernetes", "image": "i", **settings}


def test_an_image_is_required(project, cluster):
    ran = project.run(
        {"runners": {"k": {"type": "kubernetes"}}, "steps": [{"runner": "k", "run": "true"}]}
    )
    assert ran.code == 2
    assert "image" in ran.stderr


def test_the_kubeconfig_setting_wins_over_the_variable(project, run_step, serve, cluster):
    project.write("own", kubeconfig(serve(own := Cluster())))
    run_step({"run": "true"}, pods(kubeconfig="own"), env={"KUBECONFIG": ".kube/config"})
    assert [len(own.jobs), len(cluster.jobs)] == [1, 0]


def test_the_kubeconfig_variable_wins_over_the_home_directory(project, run_step, serve, cluster):
    project.write("own", kubeconfig(serve(own := Cluster())))
    run_step({"run": "true"}, pods(), env={"KUBECONFIG": "own"})
    assert [len(own.jobs), len(cluster.jobs)] == [1, 0]


def test_resources_are_the_containers(run_step, cluster):
    resources = {"limits": {"memory": "2Gi"}}
    run_step({"run": "true"}, pods(resources=resources))
    assert cluster.pod["containers"][0]["resources"] == resources


def test_pod_merges_lists_by_name_and_a_container_without_one_is_the_jobs(run_step, cluster):
    containers = [{"imagePullPolicy": "Never"}, {"name": "side", "image": "s"}]
    run_step({"run": "true"}, pods(pod={"containers": containers}))
    merged = [(one["image"], one.get("imagePullPolicy")) for one in cluster.pod["containers"]]
    assert merged == [("i", "Never"), ("s", None)]


def test_a_pod_gets_the_declared_env_and_six_variables_of_the_workflow(run_step, cluster):
    names = [
        "CI",
        *(f"GITHUB_{name}" for name in ("SERVER_URL", "REPOSITORY", "SHA", "REF", "RUN_ID")),
    ]
    env = dict.fromkeys([*names, "GITHUB_ACTOR", "INHERITED"], "x")
    run_step({"run": ["true"], "env": {"DECLARED": "x"}}, pods(), env=env)
    assert {name for name, value in cluster.env.items() if value == "x"} == {*names, "DECLARED"}


def test_a_pod_gets_no_github_path_from_earlier_steps(run, cluster):
    steps = [{"run": 'echo /local/tools >> "$GITHUB_PATH"'}, {"runner": "k", "run": "true"}]
    run({"runners": {"k": pods()}, "steps": steps})
    assert "/local/tools" not in json.dumps(cluster.pod)


@pytest.mark.parametrize(
    "step",
    [
        {"env": {"DB_PASSWORD": "made-up-1"}},
        {"stdin": "made-up-1"},
        {"run": "echo {{ ('made-up-' ~ 1) * 10000 }}"},
    ],
    ids=["secret", "stdin", "large value"],
)
def test_what_travels_in_a_secret_that_the_job_owns(run_step, cluster, step):
    run_step({"run": "true", **step}, pods())
    (secret,) = cluster.secrets
    assert "made-up-1" not in json.dumps(cluster.jobs)
    assert any(b"made-up-1" in base64.b64decode(value) for value in secret["data"].values())
    assert secret["metadata"]["ownerReferences"][0]["uid"] == "the-job"


def test_the_cluster_ends_a_job_a_minute_after_its_timeout(run_step, cluster):
    run_step({"run": "true", "timeout": 100}, pods())
    assert cluster.jobs[0]["spec"]["activeDeadlineSeconds"] == 160


def test_a_job_that_is_cancelled_is_deleted(run, serve, cluster):
    async def fail_once_there_is_a_pod(seen):
        await asyncio.to_thread(wait_until, lambda: cluster.pods)
        return status(400)

    cluster.state = UNSCHEDULED
    jobs = [{"runner": "k", "run": "true"}, {"http": serve(fail_once_there_is_a_pod).url}]
    assert (
        run({"runners": {"k": pods()}, "steps": [{"parallel": jobs}]})["counts"]["cancelled"] == 1
    )
    assert cluster.pods == {}


def test_a_pod_may_stay_unscheduled_only_for_pending_timeout(run_step, cluster):
    cluster.state = UNSCHEDULED
    result = run_step({"run": "true", "timeout": 10}, pods(pending_timeout=0.1))
    assert result["error"]["code"] == "UNSCHEDULABLE"


def submitted(server, **keys):
    return {"url": server.url + "/jobs", "json": {}, **keys}


def test_poll_gets_the_same_url_by_default(run_step, serve):
    server = serve(in_turn({"done": False}, {"done": True}))
    run_step({"http": submitted(server, poll={"until": "reply.output.done", "every": "10ms"})})
    assert [(seen.method, seen.path) for seen in server.seen] == [
        ("POST", "/jobs"),
        ("GET", "/jobs"),
    ]


def test_poll_does_not_hurry_by_default(run_step, serve):
    server = serve(in_turn(status(503)))
    run_step({"http": {"url": server.url, "poll": {}}, "timeout": 0.6})
    assert len(server.seen) <= 1


@pytest.mark.parametrize("code", [408, 429])
def test_a_408_or_a_429_while_polling_means_not_yet(run_step, serve, code):
    server = serve(in_turn({"done": False}, status(code), {"done": True}))
    result = run_step(
        {"http": submitted(server, poll={"until": "reply.output.done", "every": "10ms"})}
    )
    assert result["output"] == {"done": True}


def test_the_submission_may_get_any_2xx(run_step, serve):
    server = serve(in_turn(status(202), status(404)))
    http = submitted(server, expect_status=404, poll={"url": "/jobs/1", "every": "10ms"})
    assert run_step({"http": http})["status"] == "completed"


def test_cancel_is_not_sent_if_the_job_completes(run_step, serve):
    server = serve(in_turn({}))
    run_step(
        {
            "http": submitted(
                server, poll={"url": "/jobs/1", "every": "10ms"}, cancel={"url": "/stop"}
            )
        }
    )
    assert server.paths == ["/jobs", "/jobs/1"]


def test_cancel_sees_the_first_reply_and_the_latest(run_step, serve):
    server = serve(in_turn({"n": 1}, {"n": 2}, status(403)))
    poll = {"until": "reply.output.n == 3", "every": "10ms"}
    cancel = {"url": "/stop/{{ submitted.output.n }}/{{ reply.status_code }}"}
    run_step({"http": submitted(server, poll=poll, cancel=cancel)})
    assert server.paths[-1] == "/stop/1/403"
