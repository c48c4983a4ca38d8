"""Random valid plans. The caller says what a job looks like."""

from hypothesis import strategies as st

_MODES = ["fail_fast", "continue_on_error", "drain"]


@st.composite
def steps(draw, job, depth=0, *, sequential=True, checks=False):
    members, unawaited = [], set()
    for position in range(draw(st.integers(1, 4))):
        step = {"id": f"s{position}"}
        earlier = [member["id"] for member in members]
        named = draw(st.lists(st.sampled_from(earlier), max_size=2, unique=True)) if earlier else []
        kinds = ["job"] * 3 + ["steps", "parallel", "plan"] * (depth < 2) + ["join"] * bool(named)
        kind = draw(st.sampled_from(kinds))
        if named:
            step["depends_on"] = named
            unawaited -= set(named)
        if kind == "job":
            step.update(draw(job))
        elif kind == "join":
            step["action"] = "join"
        else:
            inner = draw(steps(job, depth + 1, sequential=kind != "parallel", checks=checks))
            step[kind] = {"steps": inner} if kind == "plan" else inner
        if kind != "join" and draw(st.integers(0, 2)) == 0:
            step["for_each"] = list(range(draw(st.integers(0, 4))))
        step.update(
            draw(_options(is_group=kind != "job" or "for_each" in step, is_join=kind == "join"))
        )
        if checks and kind != "join":
            _add_checks(draw, step)
        if sequential and draw(st.integers(0, 2)) == 0:
            step["async"] = True
            unawaited.add(step["id"])
        members.append(step)
    if unawaited:
        join = {"id": "end", "action": "join", "depends_on": sorted(unawaited)}
        members.append({**join, **draw(_options(is_group=True, is_join=True))})
    return members


def _add_checks(draw, step):
    until = {"max": 2, "until": "round.index == 1"}
    if rounds := draw(st.sampled_from([None] * 4 + [2, 3, until, {**until, "until": "false"}])):
        step["rounds"] = rounds
    if check := draw(st.sampled_from([None] * 5 + ["true", "false", "result.duration_ms < 3000"])):
        step["assert"] = check
    can_race = "parallel" in step and not any("action" in one for one in step["parallel"])
    if (can_race or "for_each" in step) and draw(st.booleans()):
        step.pop("tolerate", None)
        step["first"] = draw(st.integers(1, 2 if "for_each" in step else len(step["parallel"])))


@st.composite
def _options(draw, is_group, is_join):
    choices = {
        "if": [None] * 6 + ["always()", "failure()", "false", "cancelled()", "not cancelled()"],
        "tolerate": [None] * 4 + [1, "50%", "all"],
        "failure_mode": [None, *_MODES] if is_group else [None],
        "max_parallel": [None, 1, 2, 3] if is_group and not is_join else [None],
    }
    drawn = {key: draw(st.sampled_from(values)) for key, values in choices.items()}
    return {key: value for key, value in drawn.items() if value is not None}


@st.composite
def plans(draw, job, *, checks=False, **top):
    defaults = {
        "max_parallel": draw(st.integers(1, 5)),
        "failure_mode": draw(st.sampled_from(_MODES)),
    }
    return {**top, "defaults": defaults, "steps": draw(steps(job, checks=checks))}
