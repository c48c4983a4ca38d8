"""What a real cluster will not do on demand, played by a scripted API server."""

import asyncio
import base64
import json
import ssl

import pytest
import trustme
from aiohttp import web

from ci_parallel import UsageError, run_plan
from ci_parallel.runners.kubernetes import cluster as cluster_module
from ci_parallel.runners.kubernetes.pods import pending_error, pod_error
from tests.support.server import hang_up, in_turn, never, status, tls_for


def container(**state):
    return {"containerStatuses": [{"name": "job", "image": "i", "state": state}]}


PASSED = container(terminated={"exitCode": 0})
EVICTED = {"phase": "Failed", "reason": "Evicted", "message": "low on memory"}


class Api:
    """Each Job's pod reaches the next of `fates` at once. No watch ever tells of it: all are dropped."""

    def __init__(self, *fates, log="{tag}B\nhello\n"):
        self.fates, self.log = list(fates), log
        self.pods, self.created = {}, []

    async def __call__(self, seen):
        name = seen.path.rpartition("/")[2]
        if seen.method == "POST":
            self.created.append(template := seen.json["spec"]["template"])
            metadata = {"name": seen.json["metadata"]["name"], **template["metadata"]}
            self.pods[metadata["name"]] = {
                "metadata": metadata,
                "spec": {},
                "status": self.fates.pop(0),
            }
            return {"metadata": {"uid": "1"}}
        if seen.method == "DELETE":
            return self.pods.pop(name, None) or status(404)
        if name == "log":
            return self.log.format(
                tag=[*self.created[-1]["spec"]["containers"][0]["command"], "", "", ""][3]
            )
        if "watch" in seen.query:
            response = web.StreamResponse()
            await response.prepare(seen.request)
            await response.write(b'{"type": "ERROR", "object": {"code": 410}}\n')
            return response
        return {"metadata": {"resourceVersion": "1"}, "items": list(self.pods.values())}


def kubeconfig(url, user=None, **cluster):
    return {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "clusters": [{"name": "c", "cluster": {"server": url, **cluster}}],
        "users": [{"name": "u", "user": user or {"token": "the-token"}}],
    }


def plan_for(run="true"):
    return {
        "runners": {"k": {"type": "kubernetes", "image": "i"}},
        "steps": [{"runner": "k", "run": run}],
    }


def run_on(project, config, run="true"):
    project.write(".kube/config", config)
    return project.run(plan_for(run))


@pytest.mark.parametrize(
    ("fates", "outcome", "attempts"),
    [
        ([EVICTED, PASSED], "hello", 2),
        ([EVICTED] * 4, "EVICTED", 4),
        ([container(terminated={"exitCode": 137, "reason": "OOMKilled"})], "OOM_KILLED", 1),
        ([container(terminated={"exitCode": 137})], "EXIT_CODE", 1),
        ([container(waiting={"reason": "ImagePullBackOff"})], "IMAGE_PULL", 1),
    ],
)
def test_what_becomes_of_a_pod_is_learned_although_the_watch_drops(
    project, serve, fates, outcome, attempts
):
    api = Api(*fates)
    result = run_on(project, kubeconfig(serve(api).url)).only
    assert (
        result["error"]["code"] if result["error"] else result["response"],
        result["attempts"],
        api.pods,
    ) == (outcome, attempts, {})


def test_arguments_still_run_in_an_image_without_a_shell(project, serve):
    api = Api(
        container(
            terminated={"exitCode": 128, "reason": "StartError", "message": 'exec: "sh": not found'}
        ),
        PASSED,
        log="hello",
    )
    assert run_on(project, kubeconfig(serve(api).url), ["/app", "$(X)"]).only["response"] == "hello"
    assert api.created[1]["spec"]["containers"][0]["command"] == ["/app", "$$(X)"]


def test_a_log_that_has_lost_its_start_is_no_pass(project, serve):
    assert (
        run_on(project, kubeconfig(serve(Api(PASSED, log="the end")).url)).only["error"]["code"]
        == "TOO_LARGE"
    )


def test_a_create_whose_reply_is_lost_makes_no_second_job(project, serve):
    api = Api(PASSED)

    async def lose_the_reply(seen):
        await api(seen)
        return hang_up(seen)

    creates = in_turn(lose_the_reply, status(409))
    logs = in_turn(status(500), api)
    server = serve(
        lambda seen: (
            creates if seen.method == "POST" else logs if seen.path.endswith("log") else api
        )(seen)
    )
    assert (run_on(project, kubeconfig(server.url)).only["response"], len(api.created)) == (
        "hello",
        1,
    )


def test_a_watch_that_loses_its_rights_fails_the_job(project, serve):
    api = Api(container(running={}))
    server = serve(lambda seen: status(401) if api.pods and seen.method == "GET" else api(seen))
    assert (run_on(project, kubeconfig(server.url)).only["error"]["code"], api.pods) == ("AUTH", {})


@pytest.fixture
def secure(serve, project):
    """A server that knows its clients by their certificates, or else by a token."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_OPTIONAL
    api = Api(PASSED)

    def handler(seen):
        is_known = (
            seen.request.transport.get_extra_info("peercert")
            or seen.headers.get("authorization") == "Bearer the-token"
        )
        return api(seen) if is_known and "/namespaces/team/" in seen.path else status(401)

    client = authority.issue_cert("me")
    project.write(".kube/ca.crt", authority.cert_pem.bytes())
    server = serve(handler, tls=tls)
    server.certificate, server.key = (
        client.cert_chain_pems[0].bytes(),
        client.private_key_pem.bytes(),
    )
    return server


@pytest.mark.parametrize("way", ["certificate", "plug-in token", "plug-in certificate"])
def test_ways_to_prove_who_we_are(project, secure, way):
    answers = {
        "plug-in token": {"token": "the-token", "expirationTimestamp": "2999-01-01T00:00:00Z"},
        "plug-in certificate": {
            "clientCertificateData": secure.certificate.decode(),
            "clientKeyData": secure.key.decode(),
        },
    }
    project.write(
        ".kube/plug-in",
        '#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" | grep -q ExecCredential && printf %s "$ANSWER"',
    ).chmod(0o755)
    user = {
        "exec": {
            "command": "./plug-in",
            "env": [{"name": "ANSWER", "value": json.dumps({"status": answers.get(way)})}],
        }
    }
    cluster = {"certificate-authority": "ca.crt"}
    if way == "certificate":
        user = {
            "client-certificate-data": base64.b64encode(secure.certificate).decode(),
            "client-key": str(project.write("key", secure.key)),
        }
        cluster = {"insecure-skip-tls-verify": True}
    ran = run_on(project, kubeconfig(secure.url, user, **cluster))
    assert (ran.only["response"], [path.name for path in (ran.directory / "logs").iterdir()]) == (
        "hello",
        ["step_1.log"],
    )


def test_from_inside_the_cluster(project, secure, monkeypatch):
    project.write(".kube/token", "the-token\n")
    project.write(".kube/namespace", "team")
    monkeypatch.setattr(cluster_module, "SERVICE_ACCOUNT", project / ".kube")
    monkeypatch.chdir(project.path)
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "HOME": project.path,
        "KUBERNETES_SERVICE_PORT": secure.port,
        "no_proxy": "*",
    }.items():
        monkeypatch.setenv(name, str(value))
    path = project.write("plan.yml", plan_for())
    with pytest.raises(UsageError, match="there is no kubeconfig"):
        asyncio.run(run_plan(path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert asyncio.run(run_plan(path))["status"] == "completed"


def test_a_cluster_that_never_answers_fails_the_job(project, serve, monkeypatch):
    monkeypatch.setattr("ci_parallel.runners.kubernetes.cluster._REQUEST_SECONDS", 0.05)
    monkeypatch.setattr("ci_parallel.runners.kubernetes.cluster._WAITS", ())
    monkeypatch.setenv("KUBECONFIG", str(project.write("config", kubeconfig(serve(never).url))))
    monkeypatch.chdir(project.path)
    results = asyncio.run(run_plan(project.write("plan.yml", plan_for())))
    assert "does not answer" in results["error"]["message"]


def test_credentials_that_cannot_work(project, serve):
    url = serve(in_turn("<html>")).url
    cases = {
        "it is not a kubeconfig": "token: [",
        "it has no 'current-context'": {"users": []},
        "no such file": kubeconfig(url, **{"certificate-authority": "absent"}),
        "false exited with code 1": kubeconfig(url, {"exec": {"command": "false"}}),
        "is not a Kubernetes API server": kubeconfig(url),
    }
    for said, config in cases.items():
        ran = run_on(project, config)
        assert (ran.code > 0, said in ran.stderr) == (True, True)


@pytest.mark.parametrize(
    ("state", "code"),
    [
        (
            container(
                waiting={
                    "reason": "CreateContainerConfigError",
                    "message": 'secret "ours" not found',
                }
            ),
            None,
        ),
        (
            container(
                waiting={
                    "reason": "CreateContainerConfigError",
                    "message": 'secret "theirs" not found',
                }
            ),
            "START_FAILED",
        ),
        ({"phase": "Failed"}, "START_FAILED"),
        ({**PASSED, "conditions": [{"type": "DisruptionTarget", "status": "True"}]}, "EVICTED"),
    ],
)
def test_diagnosis(state, code):
    trouble = pod_error({"metadata": {}, "status": state}, "ours", is_gone=False)
    assert (trouble and trouble.failure.code) == code


def test_an_unscheduled_pod_waits_only_while_room_may_come():
    pod = {
        "status": {
            "conditions": [
                {"type": "PodScheduled", "status": "False", "message": "Insufficient cpu"}
            ]
        }
    }
    assert pending_error(pod, [], others_run=False).failure.code == "UNSCHEDULABLE"
    assert (
        pending_error(pod, [], others_run=True)
        is pending_error(pod, [{"reason": "TriggeredScaleUp"}], others_run=False)
        is None
    )
    assert pending_error({"status": {}}, [], others_run=False) is None


CONFLICT = status(
    409, {"reason": "Conflict", "message": "Operation cannot be fulfilled on resourcequotas"}
)


def routed(api, **handlers):
    """Sends the requests for some resources, by their last path segment, elsewhere."""
    return lambda seen: handlers.get(seen.path.rpartition("/")[2], api)(seen)


def test_a_job_that_loses_the_race_for_the_quota_is_created_again(project, serve):
    api = Api(PASSED)
    server = serve(routed(api, jobs=in_turn(CONFLICT, CONFLICT, api)))
    assert run_on(project, kubeconfig(server.url)).only["response"] == "hello"
    assert len(api.created) == 1


@pytest.mark.parametrize(
    ("answer", "creates"), [(CONFLICT, 2), (status(409, {"reason": "AlreadyExists"}), 1)]
)
def test_a_secret_is_created_again_only_if_it_does_not_exist(project, serve, answer, creates):
    server = serve(routed(Api(PASSED), secrets=in_turn(answer, {})))
    project.write(".kube/config", kubeconfig(server.url))
    plan = plan_for()
    plan["steps"][0]["stdin"] = "data"
    assert project.run(plan).code == 0
    assert server.paths.count("/api/v1/namespaces/team/secrets") == creates


@pytest.mark.parametrize("run", ["echo {{ env.WHERE }}", ["echo", "at {{ env.WHERE }}"]])
def test_a_variables_value_is_in_the_secret_and_not_in_the_job_or_the_turn_log(project, serve, run):
    server = serve(routed(Api(PASSED), secrets=in_turn({})))
    project.write(".kube/config", kubeconfig(server.url))
    plan = plan_for(run)
    plan["steps"][0]["env"] = {"COPY": "{{ env.WHERE }}"}
    ran = project.run(plan, env={"WHERE": "plain words"})
    created = {seen.path.rpartition("/")[2]: seen for seen in server.seen if seen.method == "POST"}
    assert (ran.code, len(created["secrets"].json["data"])) == (0, 2)
    assert (
        b"plain words" not in created["jobs"].body + (ran.directory / "turn-log.jsonl").read_bytes()
    )


def waiting(reason, message):
    return container(waiting={"reason": reason, "message": message})


class ChangingApi(Api):
    """Its one pod moves on to the next state each time that it is listed."""

    async def __call__(self, seen):
        if seen.path.endswith("/pods") and "watch" not in seen.query:
            for pod in self.pods.values():
                pod["status"] = self.fates.pop(0) if self.fates else pod["status"]
        return await super().__call__(seen)


THROTTLED = waiting("ErrImagePull", "pull QPS exceeded")
BACK_OFF = waiting("ImagePullBackOff", 'Back-off pulling image "i"')


@pytest.mark.parametrize(
    ("states", "said"),
    [
        ([THROTTLED, BACK_OFF], []),
        ([BACK_OFF], ['Failed to pull image "i": pull QPS exceeded', "Error: ErrImagePull"]),
        ([waiting("CreateContainerConfigError", "failed to sync secret cache: timed out")], []),
    ],
    ids=["throttled pull", "throttled pull known only from events", "slow cache"],
)
def test_what_the_kubelet_retries_is_waited_for(project, serve, states, said):
    events = in_turn({"items": [{"reason": "Failed", "message": one} for one in said]})
    server = serve(routed(ChangingApi({}, *states, PASSED), events=events))
    assert run_on(project, kubeconfig(server.url)).only["response"] == "hello"


def test_a_pull_that_fails_for_good_after_a_throttle_fails_the_job(project, serve):
    server = serve(ChangingApi({}, THROTTLED, waiting("ErrImagePull", "not found")))
    assert (
        run_on(project, kubeconfig(server.url)).error
        == "IMAGE_PULL: cannot pull the image i: not found"
    )


@pytest.mark.parametrize(
    ("message", "fails"),
    [("failed to sync configmap cache", False), ('secret "a" not found', True)],
)
def test_a_failed_mount_is_waited_for_only_if_the_kubelet_is_busy(message, fails):
    events = [{"reason": "FailedMount", "message": message}]
    assert bool(pending_error({"status": {}}, events, others_run=False)) is fails


def test_an_empty_kubeconfig_in_the_list_is_skipped(project, serve):
    project.write("empty", "")
    project.write("full", kubeconfig(serve(Api(PASSED)).url))
    assert project.run(plan_for(), env={"KUBECONFIG": "empty:full"}).only["response"] == "hello"


def test_every_request_impersonates_as_the_kubeconfig_says(project, serve):
    server = serve(Api(PASSED))
    user = {"as": "ci", "as-uid": 7, "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["z"]}}
    run_on(project, kubeconfig(server.url, user))
    sent = {
        tuple(f"{name}: {value}" for name, value in seen.request.headers.items() if "Imp" in name)
        for seen in server.seen
    }
    expected = ["User: ci", "Uid: 7", "Group: a", "Group: b", "Extra-x%2Fy: z"]
    assert sent == {tuple(f"Impersonate-{header}" for header in expected)}


def test_the_proxy_url_of_a_kubeconfig_is_used(project, serve, closed_port):
    config = kubeconfig(f"http://127.0.0.1:{closed_port}", **{"proxy-url": serve(Api(PASSED)).url})
    assert run_on(project, config).only["response"] == "hello"


def test_a_socks_proxy_url_is_a_clear_error(project, closed_port):
    address = f"127.0.0.1:{closed_port}"
    ran = run_on(project, kubeconfig(f"http://{address}", **{"proxy-url": f"socks5://{address}"}))
    assert "proxy-url names a socks5:// proxy" in ran.stderr


def test_the_certificate_is_checked_against_tls_server_name(project, serve):
    tls = tls_for("kubernetes.test", project.write(".kube/ca.crt", ""))
    cluster = {"certificate-authority": "ca.crt", "tls-server-name": "kubernetes.test"}
    config = kubeconfig(serve(Api(PASSED), tls=tls).url, **cluster)
    assert run_on(project, config).only["response"] == "hello"


def test_the_namespace_setting_wins_over_the_context(project, serve):
    server = serve(Api(PASSED))
    project.write(".kube/config", kubeconfig(server.url))
    plan = plan_for()
    plan["runners"]["k"]["namespace"] = "mine"
    project.run(plan)
    assert "/apis/batch/v1/namespaces/mine/jobs" in server.paths


def test_the_cluster_cleans_up_if_we_cannot(project, serve):
    server = serve(Api(PASSED))
    run_on(project, kubeconfig(server.url))
    (spec,) = [seen.json["spec"] for seen in server.seen if seen.method == "POST"]
    assert spec["activeDeadlineSeconds"] == 24 * 3600 + 60
    assert spec["ttlSecondsAfterFinished"] == 300
