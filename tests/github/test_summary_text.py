import pytest
from markdown_it import MarkdownIt

from tests.support.github import Step

URL = "postgres://me:p_a&s'<s>@db/x?y=1"
MARKUP = "`` ``` " + "`" * 300 + "\n\n</pre></details>\n\n# <script>\n[a](http://b) ![c](d)"


def summary_of(project, plan, **env):
    return Step(project, {"upload-artifact": "false", "plan": plan}, env=env).summary


@pytest.mark.parametrize(
    "plan",
    [
        [{"run": 'echo "cannot reach $VALUE"; exit 1'}],
        [{"for_each": [URL], "run": "exit 1"}],
        {"name": URL, "steps": [{"run": "true"}]},
        [
            {
                "run": "true",
                "on_result": [
                    {"always": True, "action": "abort_pipeline", "message": "{{ env.VALUE }}"}
                ],
            }
        ],
    ],
    ids=["output", "item", "name", "error"],
)
def test_text_stays_literal_for_githubs_masker(project, plan):
    masked = summary_of(project, plan, VALUE=URL).replace(URL, "***")
    assert "***" in masked
    assert "postgres" not in masked


def test_a_long_error_is_not_cut_within_a_word(project):
    rule = {"always": True, "action": "abort_pipeline", "message": "x " * 492 + URL}
    assert "postgres" not in summary_of(project, [{"run": "true", "on_result": [rule]}])


def test_no_text_becomes_markup(project):
    step = {"for_each": ["</summary><script>"], "run": 'echo "$VALUE"; exit 1'}
    summary = summary_of(project, {"name": "` <script> ``", "steps": [step]}, VALUE=MARKUP)
    page = MarkdownIt().render(summary)
    assert [tag for tag in ("<script", "<a ", "<img", "<h1") if tag in page] == []
    assert page.count("</details>") == 1
