"""Random plans, whose jobs note that they ran and fail while a file says so."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

SEEDS = range(20)


@dataclass
class Node:
    id: str
    kind: str
    is_cleanup: bool = False
    waits: list = field(default_factory=list)
    members: list = field(default_factory=list)
    items: list = field(default_factory=list)


def random_members(rng, prefix, kind, depth):
    members = []
    for position in range(rng.randint(1, 3) + (not depth)):
        inner = rng.choice(["run", "run", "steps", "parallel"] if depth < 2 else ["run"])
        node = Node(f"{prefix}{position}", inner)
        node.is_cleanup = inner == "run" and position > 0 and rng.random() < 0.2
        node.items = ["x", "y", "z"][: rng.choice([0, 0, 0, 2, 3])] * (not node.is_cleanup)
        node.waits = members[-1:] if kind == "steps" else [m for m in members if rng.random() < 0.3]
        node.members = random_members(rng, node.id, inner, depth + 1) if inner != "run" else []
        members.append(node)
    return members


def as_step(node, kind, path):
    name = f"{path}{node.id}" + (f"-{{{{ v{node.id} }}}}" if node.items else "")
    step = {"id": node.id}
    if node.kind == "run":
        step["run"] = f"echo {name} >> ran; test ! -e broken/{name}"
    else:
        step[node.kind] = [as_step(member, node.kind, f"{name}_") for member in node.members]
    step |= {"for_each": node.items, "as": f"v{node.id}"} if node.items else {}
    step |= {"depends_on": [m.id for m in node.waits]} if kind == "parallel" and node.waits else {}
    return step | ({"if": "always()"} if node.is_cleanup else {})


def routes_in(members, route=()):
    """Each step and each item, as the pairs of a node and an item that lead to it."""
    for node in members:
        yield (*route, (node, None))
        for item in node.items:
            yield (*route, (node, item))
        for item in node.items or [None]:
            yield from routes_in(node.members, (*route, (node, item)))


def name_of(route):
    return "_".join(node.id + (f"-{item}" if item else "") for node, item in route)


def jobs_in(members, route=()):
    routes = (one for one in routes_in(members, route) if one[-1][0].kind == "run")
    return {name_of(one): one for one in routes if one[-1][1] or not one[-1][0].items}


def expected(members, routes, start=()):
    """The jobs at the ends of the routes, those that they wait for, and the clean-ups on the way."""
    jobs = set()
    named = [node for node in members if any(route[0][0] is node for route in routes)]
    whole = [node for node in members if node.is_cleanup and named]
    pending = [other for node in named for other in node.waits]
    while pending:
        whole.append(node := pending.pop())
        pending += node.waits
    for node, item in ((one, item) for one in named for item in one.items or [None]):
        rests = [one[1:] for one in routes if one[0][0] is node and one[0][1] in (item, None)]
        here = (*start, (node, item))
        if () in rests:
            jobs |= set(jobs_in(node.members, here)) if node.members else {name_of(here)}
        elif rests:
            jobs |= expected(node.members, rests, here)
    return jobs | set(jobs_in(whole, start))


class Case:
    def __init__(self, project, seed):
        self.project, self.rng = project, random.Random(seed)
        self.members = random_members(self.rng, "s", "steps", 0)
        self.jobs = jobs_in(self.members)
        mode = self.rng.choice(["fail_fast", "drain", "continue_on_error"])
        steps = [as_step(node, "steps", "") for node in self.members]
        project.write("ci-parallel.yml", {"defaults": {"failure_mode": mode}, "steps": steps})

    def run(self, *options):
        self.project.write("ran", "")
        ran = self.project.cli("run", *options)
        assert ran.code in (0, 1), ran
        return ran, Counter((self.project / "ran").read_text().split())

    def key_of(self, route):
        parts = (node.id + (f"[{node.items.index(item)}]" if item else "") for node, item in route)
        return "/".join(parts)


@pytest.mark.parametrize("seed", SEEDS)
def test_exactly_the_selected_what_they_wait_for_and_their_cleanups_run_once(project, seed):
    case = Case(project, seed)
    for _ in range(2):
        routes = case.rng.choices(list(routes_in(case.members)), k=case.rng.randint(1, 3))
        names = [
            "/".join(node.id + (f"[{item}]" if item else "") for node, item in route)
            if case.rng.random() < 0.5
            else case.key_of(route)
            for route in routes
        ]
        ran, started = case.run(*(f"--only={name}" for name in names))
        assert (ran.code, ran.results["partial"]) == (0, True), ran
        assert started == Counter(expected(case.members, routes)), names


@pytest.mark.parametrize("seed", SEEDS)
def test_failed_starts_nothing_that_was_skipped_and_in_the_end_covers_every_failure(project, seed):
    case = Case(project, seed)

    def break_some(count):
        for name in case.rng.choices(sorted(case.jobs), k=count):
            project.write(f"broken/{name}", "")

    break_some(3)
    ran, started = case.run()
    skipped = [event["key"] for event in ran.events if event["event"] == "step_skipped"]
    owed = set()
    for turn in range(20):
        broken = {path.name for path in (project / "broken").iterdir()}
        failed = {event["key"] for event in ran.events if event["event"] == "step_failed"}
        owed -= started.keys() - broken
        owed |= {name for name in started if case.key_of(case.jobs[name]) in failed}
        if ran.code == 0:
            break
        (project / "broken" / case.rng.choice(sorted(broken))).unlink() if broken else None
        # A job that passed before may now fail, and keep the others from starting.
        break_some(int(turn < 2))
        ran, started = case.run("--failed")
        assert set(started.values()) <= {1}
        keys = [case.key_of(case.jobs[name]) for name in started]
        assert [
            key
            for key in keys
            if (f"{key}/").startswith(tuple(one + end for one in skipped for end in "/["))
        ] == []
    assert (ran.code, owed) == (0, set())
