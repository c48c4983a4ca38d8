"""A changed fingerprint makes users pay again for every answer that they have stored."""

import pytest

from tests.support.server import completion

RUNNER = "runners: {ai: {type: openai, url: 'http://model.invalid/v1', model: small%s}}\n"
PROMPTS = {
    "plain": ("", "- {prompt: Hello}"),
    "settings": ("", "- {prompt: Hello, system: Be brief, temperature: 0.2, max_tokens: 50}"),
    "params": (", params: {top_p: 0.00001, max_tokens: 9}, headers: {x-a: b}", "- {prompt: Hello}"),
    "escapes": ("", r'- {prompt: "é \"1e16\" \\ \t \x7f \x1f \u2028 😀 </a>"}'),
    "exponents": (
        "",
        "- {prompt: 2e20, output_schema: {type: number, maximum: 1.5e+16, minimum: 1.0e-7}}",
    ),
    "long integer": ("", f"- {{prompt: Hello, output_schema: {{type: number, maximum: {2**70}}}}}"),
    "name that is not UTF-8": ("", "- {for_each: {glob: '*.txt'}, prompt: 'Read {{ item }}'}"),
    "attachment": ("", "- {prompt: Describe it, attach: logo.png}"),
    "conversation": ("", "- {prompt: One}\n- {prompt: Two, resume: true}"),
    "feedback": (
        "",
        "- {prompt: 'Fix {{ round.feedback }}', rounds: 2, assert: round.index == 1}",
    ),
    "worktree": (
        "",
        "- {for_each: [1.5e+16], worktree: true, steps: [{prompt: '{{ item }}', save_to: a.md}]}",
    ),
}
EXPECTED = {
    "plain": ["e3bf9209dda518d5be53fafcbc5ea57f"],
    "settings": ["e8b34524e8e1cb9a5c11ec5cd1886479", "984031e7ee7efd0bd59bccfc7ff718b2"],
    "params": ["103fe6abd2abe9d9fdbf6cf23254085c", "4538231c43c356220627794f28029767"],
    "escapes": ["67107a4aee2e8ed5f6f796a59a67358d"],
    "exponents": ["c7d314a732ea77a19697733002de6d62"],
    "long integer": ["5ef35bc3285db97e995d647d25800abf"],
    "name that is not UTF-8": ["ccc420d7a15b579f72d0d86e24bf29a4"],
    "attachment": ["786886eff978ee52eedc0eb9ca8642d0"],
    "conversation": ["4a295ad84e0015be0f142c1f00812fb4", "76c9fc7430fa52f2a15dd8fef1bc045c"],
    "feedback": [
        "3d1e37700d85d2ed9c2ee374fca4d845",
        "c005d88b2eb3be5e62d679937eae1635",
        "d24e5dbe0dbd09b27e6c5761c5f27ed3",
    ],
    "worktree": ["4a15e360d913714e26551605fe0fb85e", "e5f6b427c45a73235b951b698576116b"],
}


@pytest.mark.parametrize("name", PROMPTS)
def test_a_prompt_has_the_fingerprint_that_earlier_versions_stored(project, serve, name):
    project.env["HTTP_PROXY"] = serve(lambda seen: completion("1")).url
    project.write("logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    project.write("caf\udce9.txt", "")
    project.commit()
    settings, steps = PROMPTS[name]
    ran = project.run(f"{RUNNER % settings}steps:\n{steps}")
    assert ran.code == 0
    fields = ("fingerprint", "similar_fingerprint")
    records = [record for event in ran.events for record in (event, event.get("changes") or {})]
    found = [record[field] for record in records for field in fields if record.get(field)]
    assert found == EXPECTED[name]
