import pytest

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.runners.prompt.structured import find_output

SCHEMA = OutputSchema({"type": ["array", "object"]})


@pytest.mark.parametrize(
    "reply",
    [
        "Bug: line 3 has rows = [] and then indexes it, which crashes.",
        "Bug on line 3: `[]` is indexed.",
        "The bug is the default of [].",
        "This crashes:\n```python\nrows = []\n```",
        'I could not read the diff, so I cannot say. An empty review looks like {"findings": []}',
        'I could not read the diff.\n```json\n{"findings": []}\n```',
        'No verdict yet. For example:\n```json\n{"ok": true}\n```',
        'It fails, though a pass would be {"ok": true}.',
    ],
)
def test_a_mention_is_a_mismatch(reply):
    with pytest.raises(StepError, match="does not give it as the answer") as raised:
        find_output(reply, SCHEMA, False)
    assert raised.value.failure.code is Code.SCHEMA_MISMATCH


@pytest.mark.parametrize(
    ("reply", "output"),
    [
        ('Here it is: {"findings": []}', {"findings": []}),
        ("I could not find any bugs: []", []),
        ("**Result:** `[1]`. Anything else?", [1]),
        ("[]\n\nnothing is wrong.", []),
        ('The answer is {"ok": true}.', {"ok": True}),
        ("Done\n```json\n[]\n```\nas you asked", []),
        ('I cannot run it, but found this:\n["a"]', ["a"]),
    ],
)
def test_an_answer_may_have_prose_around_it(reply, output):
    assert find_output(reply, SCHEMA, False) == (output, True)
