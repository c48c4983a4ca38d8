"""The plans and workflows that the manual and the examples hold."""

import re

from tests.support.project import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def yaml_blocks():
    return {
        f"{page.name}-{number}": block
        for page in PAGES
        for number, block in enumerate(
            re.findall(r"^```yaml\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE), 1
        )
    }


def is_workflow(text):
    return bool(re.search(r"^jobs:", text, re.MULTILINE))


def workflows():
    files = [*ROOT.glob("examples/workflows/*.yml"), *ROOT.glob(".github/workflows/*.yml")]
    texts = {**yaml_blocks(), **{path.name: path.read_text("utf-8") for path in sorted(files)}}
    return {name: text for name, text in texts.items() if is_workflow(text)}


def timeless(value):
    """Results, less what differs from one run to the next."""
    if isinstance(value, dict):
        return {
            key: timeless(inner)
            for key, inner in value.items()
            if not key.endswith("_at")
            and key not in ("run_id", "duration_ms", "median_ms", "spent")
        }
    return [timeless(inner) for inner in value] if isinstance(value, list) else value
