"""A key names one step or item in a run: `lint`, `checks/lint`, `review[3]`, `review[3]/diff`.

A round has its index after an `@`: `fix[3]@0`, `fix[3]@0/test`.
"""

import re

# Stands for every position at once, in the keys of `UnstartedItems.template`.
ANY_INDEX = "[#]"

_INDEX = re.compile(r"\[(\d+)\]")
_SEPARATOR = re.compile(r"[/\[@]")
_ROUND = re.compile(r"@(\d+)")


def member_key(group: str, step_id: str) -> str:
    """The plan itself is the group whose key is empty."""
    return f"{group}/{step_id}" if group else step_id


def item_key(loop: str, position: int) -> str:
    return f"{loop}[{position}]"


def round_key(step: str, index: int) -> str:
    return f"{step}@{index}"


def rounds_in(key: str) -> list[tuple[str, int]]:
    """`a@1/b@0` is in round 1 of `a`, and in round 0 of `a@1/b`."""
    return [(key[: match.start()], int(match[1])) for match in _ROUND.finditer(key)]


def is_in_round(key: str) -> bool:
    return "@" in key


def step_of_round(key: str) -> str | None:
    """`a[1]@0` is a round of `a[1]`. `a@0/b` is only in one, and gives None."""
    step, _, index = key.rpartition("@")
    return step if step and index.isdecimal() else None


def is_within(key: str, group: str) -> bool:
    """Whether the key is the group's own, or that of something in it."""
    return key == group or key.startswith((f"{group}/", f"{group}[", f"{group}@"))


def outermost_loop_of(key: str) -> str:
    """Returns the key of the outermost loop around this key, or the key itself if there is none."""
    return key.partition("[")[0]


def indexes_in(key: str) -> list[int]:
    return [int(index) for index in _INDEX.findall(key)]


def item_keys_in(key: str) -> list[str]:
    """`a[1]/b[2]/c` is within the items `a[1]` and `a[1]/b[2]`."""
    return [key[: index.end()] for index in _INDEX.finditer(key)]


def without_indexes(key: str) -> str:
    return _INDEX.sub("[]", key)


def without_rounds(key: str) -> str:
    return _ROUND.sub("", key)


def groups_around(key: str) -> list[str]:
    """`a[1]/b@0` is within `a`, `a[1]` and `a[1]/b`."""
    return [key[: match.start()] for match in _SEPARATOR.finditer(key)]
