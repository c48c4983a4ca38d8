"""How the cost grows with the size, and what is spent on an input that is past a limit."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import Bench, Row

_MOST_GROWTH = 13
_MOST_REFUSAL_SECONDS = 10
_MOST_MEGABYTES = 150
_UNDER_CAP = ["sh", "-c", 'ulimit -v 1000000 && exec "$@"', "sh"]
_TINY_BYTES = 60_000_000

# A case writes the files that it needs for a size, and returns the plan.
Case = Callable[[Bench, int], Any]


@contextmanager
def _in_new_directory(bench: Bench) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
        (Path(directory) / "source").write_text("source")
        yield bench._replace(directory=Path(directory))


def _wildcard_outputs(bench: Bench, size: int) -> Any:
    (bench.directory / "out").mkdir()
    cache = {"inputs": "source", "outputs": ["out/{{ item }}.*"]}
    return [{"for_each": {"range": size}, "run": "echo > out/{{ item }}.txt", "cache": cache}]


def _wildcard_artifacts(bench: Bench, size: int) -> Any:
    (bench.directory / "r").mkdir()
    return [{"for_each": {"range": size}, "run": "echo > r/{{ item }}.xml", "artifacts": "r/*.xml"}]


def _exports(bench: Bench, size: int) -> Any:
    return [{"run": f"echo LATEST={number} >> $GITHUB_ENV"} for number in range(size)]


def _prompts(bench: Bench, size: int) -> Any:
    runners = {"ai": {"type": "openai", "url": bench.url, "model": "m"}}
    return {"runners": runners, "steps": [{"prompt": str(number)} for number in range(size)]}


def _cached_steps(bench: Bench, size: int) -> Any:
    cache = {"inputs": "source", "outputs": []}
    return [{"run": f"echo {number}", "cache": cache} for number in range(size)]


def _saving_steps(bench: Bench, size: int) -> Any:
    return [{"run": f"echo {number}", "save_to": "latest"} for number in range(size)]


def _reusable_items(bench: Bench, size: int) -> Any:
    return [{"for_each": {"range": size}, "run": "echo $PATH {{ item }}", "reuse": True}]


def _wide_table(bench: Bench, size: int) -> Any:
    rows = (",".join(f"{kind}{number}" for number in range(size)) for kind in ("name", "cell"))
    (bench.directory / "wide.csv").write_text("\n".join(rows))
    return [{"for_each": {"file": "wide.csv"}, "run": "echo {{ item.name0 }}"}]


def _parts_of(name: str) -> Case:
    """The text is the manual, over and over."""

    def case(bench: Bench, size: int) -> Any:
        pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
        text = "\n".join(page.read_text("utf-8") for page in pages)
        with (bench.directory / name).open("w") as file:
            file.writelines([text] * round(size * 1_000_000 / len(text)))
        return [{"for_each": {"parts": name}, "if": "item == ''", "run": "true"}]

    return case


_GROWING: dict[str, tuple[Case, int]] = {
    "items with `outputs: out/{{ item }}.*`": (_wildcard_outputs, 200),
    "items with `artifacts: r/*.xml`": (_wildcard_artifacts, 200),
    "items with `reuse: true`": (_reusable_items, 200),
    "steps in sequence that write `$GITHUB_ENV`": (_exports, 200),
    "prompts in sequence": (_prompts, 200),
    "cached steps in sequence": (_cached_steps, 200),
    "steps in sequence with one `save_to`": (_saving_steps, 200),
    "columns in a CSV file": (_wide_table, 3000),
    "MB of Markdown in `parts`": (_parts_of("long.md"), 5),
    "MB of other text in `parts`": (_parts_of("long.txt"), 5),
}


def _write_repeated(path: Path, unit: str, size: int, start: str = "", end: str = "") -> None:
    """Writes the file in pieces, since a child's peak memory starts at that of this process."""
    piece = unit * (size // len(unit) // 1000)
    with path.open("w") as file:
        file.writelines([start, *[piece] * 1000, end])


def _tiny_items(name: str, unit: str, start: str = "", end: str = "") -> Case:
    def case(bench: Bench, size: int) -> Any:
        _write_repeated(bench.directory / name, unit, size, start, end)
        return [{"for_each": {"file": name}, "run": "true"}]

    return case


def _printed_items(field: str, unit: str, start: str = "", end: str = "") -> Case:
    def case(bench: Bench, size: int) -> Any:
        _write_repeated(bench.directory / "data", unit, size, start, end)
        items = f"{{{{ step.a.{field} }}}}"
        return [{"id": "a", "run": "cat data"}, {"for_each": items, "run": "true"}]

    return case


def _reply(bench: Bench, size: int) -> Any:
    request = {"id": "a", "http": f"{bench.url}/items/{size}"}
    return [request, {"for_each": "{{ step.a.output }}", "run": "true"}]


def _large_diff(bench: Bench, size: int) -> Any:
    _write_repeated(bench.directory / "data", "a line of a generated file " * 3 + "\n", 200_000_000)
    commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m"
    script = f"git init -q && {commit} first && git add data && {commit} second"
    subprocess.run(script, shell=True, cwd=bench.directory, check=True)
    return [{"for_each": {"diff": "HEAD~"}, "run": "true"}]


def _nested_rounds(bench: Bench, size: int) -> Any:
    step: dict[str, Any] = {"run": "false", "rounds": 100}
    for _ in range(3):
        step = {"steps": [step], "rounds": 100}
    return [step]


_TOO_LARGE: dict[str, Case] = {
    "60 MB of tiny items in a text file": _tiny_items("items.txt", "ab\n"),
    "The same in JSON": _tiny_items("items.json", "{},", "[", "{}]"),
    "The same in JSON Lines": _tiny_items("items.jsonl", '{"name":"abcde"}\n'),
    "The same in CSV": _tiny_items("items.csv", "abcdefg,abcdefg\n", "a,b\n"),
    "The same in YAML": _tiny_items("items.yml", "- name: abcdefg\n"),
    "The same in `.lines`": _printed_items("lines", "ab\n"),
    "The same as JSON on stdout": _printed_items("output", "{},", "[", "{}]"),
    "The same in an HTTP reply": _reply,
    "A diff of 200 MB": _large_diff,
    "Four nested `rounds: 100`": _nested_rounds,
}


def _cpu_seconds(bench: Bench, case: Case, size: int) -> float:
    with _in_new_directory(bench) as bench:
        return bench.once(bench.ours("plan", case(bench, size))).cpu_seconds


def growth(bench: Bench) -> Iterator[Row]:
    for what, (case, size) in _GROWING.items():
        small, large = (_cpu_seconds(bench, case, count) for count in (size, 10 * size))
        figure = f"{large:.3g} s and {small:.3g} s of CPU"
        yield Row(f"{10 * size:,} {what}, against {size:,}", figure, large / small, _MOST_GROWTH)

    with _in_new_directory(bench) as fresh:
        record = '{"id":12345,"name":"a name"},'
        _write_repeated(fresh.directory / "data", record, 35_000_000, "[", "{}]")
        megabytes = fresh.once(fresh.ours("plan", [{"run": "cat data"}])).megabytes
    what = "A 35 MB JSON array on stdout that nothing reads: peak memory"
    yield Row(what, f"{megabytes:.0f} MB", None, _MOST_MEGABYTES, megabytes)

    for what, case in _TOO_LARGE.items():
        with _in_new_directory(bench) as fresh:
            sample = fresh.once([*_UNDER_CAP, *fresh.ours("plan", case(fresh, _TINY_BYTES))], 1)
            results = json.loads((fresh.directory / "ci-parallel-results/results.json").read_text())
        assert results["failures"][0]["code"] == "TOO_LARGE", results["failures"]
        figure = f"{sample.seconds:.2g} s, {sample.megabytes:.0f} MB"
        yield Row(f"{what}: rejected", figure, None, _MOST_REFUSAL_SECONDS, sample.seconds)
