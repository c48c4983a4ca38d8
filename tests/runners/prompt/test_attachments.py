import base64

import pytest

from tests.support.server import completion, status

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PDF = b"%PDF-1.7\n" + bytes(range(256))
PNG_64, PDF_64 = (base64.b64encode(data).decode() for data in (PNG, PDF))
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG_64}", f"data:application/pdf;base64,{PDF_64}"
PARTS = {
    "openai": [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "file", "file": {"filename": "b.pdf", "file_data": PDF_URL}},
        {"type": "text", "text": "What is this?"},
    ],
    "openai-responses": [
        {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
        {"type": "input_file", "filename": "b.pdf", "file_data": PDF_URL},
        {"type": "input_text", "text": "What is this?"},
    ],
    "anthropic": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG_64}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": PDF_64},
        },
        {"type": "text", "text": "What is this?"},
    ],
}


@pytest.fixture
def server(project, serve):
    project.write("a.png", PNG)
    project.write("docs/b.pdf", PDF)
    return serve(lambda seen: completion("a picture"))


def plan_for(server, attach="a.png", *later, kind="openai", **step):
    return {
        "runners": {"ai": {"type": kind, "url": server.url, "model": "m"}},
        "steps": [{"prompt": "What is this?", "attach": attach, **step}, *later],
    }


def all_that_is_kept(ran):
    files = (path for path in ran.directory.rglob("*") if path.is_file())
    return ran.stderr + "".join(path.read_text() for path in files)


@pytest.mark.parametrize("kind", PARTS)
def test_each_api_gets_images_and_pdfs_in_its_own_form(project, server, kind):
    project.run(plan_for(server, ["a.png", "docs/b.pdf"], kind=kind))
    body = server.seen[0].json
    assert body.get("messages", body.get("input")) == [{"role": "user", "content": PARTS[kind]}]


def test_a_template_may_give_the_list(project, server):
    project.run(plan_for(server, "{{ item }}", for_each=[["a.png", "docs/b.pdf"]]))
    assert server.seen[0].prompt == PARTS["openai"]


def test_the_content_decides_the_type_and_not_the_name(project, server):
    project.write("photo.jpg", PNG)
    project.run(plan_for(server, "photo.jpg"))
    assert server.seen[0].prompt[0] == PARTS["openai"][0]


@pytest.mark.parametrize(
    ("path", "problem"),
    [("plan.yml", "is no PNG"), ("gone.png", "cannot read"), ("../a.png", "outside the workspace")],
)
def test_a_file_that_cannot_be_attached_fails_the_job_unsent(project, server, path, problem):
    ran = project.run(plan_for(server, path))
    assert (ran.code, problem in ran.error, server.seen) == (1, True, [])


def test_an_agent_takes_no_attachment(project):
    plan = {"runners": {"a": {"type": "codex"}}, "steps": [{"prompt": "hi", "attach": "a.png"}]}
    ran = project.run(plan)
    assert (ran.code, "attach" in ran.stderr) == (2, True)


def test_the_log_has_the_path_and_no_base64(project, server):
    kept = all_that_is_kept(project.run(plan_for(server)))
    assert ("a.png" in kept, PNG_64[:40] in kept) == (True, False)


def test_an_error_that_quotes_the_request_shows_no_base64(project, server):
    server.handler = lambda seen: status(400, {"error": {"message": f"bad: {seen.body.decode()}"}})
    ran = project.run(plan_for(server))
    assert (ran.code, PNG_64[:40] in all_that_is_kept(ran)) == (1, False)


@pytest.mark.parametrize(("content", "calls"), [(PNG, 1), (PNG + b"!", 2)])
def test_resume_asks_again_only_if_the_content_has_changed(project, server, content, calls):
    project.run(plan_for(server))
    project.write("a.png", content)
    project.run(plan_for(server), "--resume", "ci-parallel-results")
    assert len(server.seen) == calls


def test_a_later_turn_is_sent_the_attachment_again(project, server):
    project.run(plan_for(server, "a.png", {"prompt": "And its colour?", "resume": True}))
    assert server.seen[1].json["messages"][0] == server.seen[0].json["messages"][0]
