"""A request that did not arrive whole, or a reply that did not, fails."""

import socket
import struct
import threading
import time

import pytest

from tests.support.server import status


@pytest.mark.parametrize("code", [301, 302])
def test_a_post_is_not_turned_into_a_get(project, serve, code):
    server = serve(lambda seen: status(code, location="/new") if seen.path == "/old" else "ok")
    post = {"url": f"{server.url}/old", "json": {"a": 1}}
    ran = project.run([{"http": post}])
    assert (ran.code, server.paths, "Send it to the final URL" in ran.error) == (1, ["/old"], True)
    assert f"`follow_redirects: false` and `expect_status: {code}`" in ran.error
    assert project.run([{"http": {**post, "url": f"{server.url}/new"}}]).code == 0
    accepting = {**post, "follow_redirects": False, "expect_status": code}
    assert project.run([{"http": accepting}]).code == 0


@pytest.mark.parametrize(("code", "sent"), [(303, ("GET", b"")), (308, ("POST", b"a"))])
def test_a_redirect_that_says_what_it_wants_is_followed(project, serve, code, sent):
    server = serve(lambda seen: status(code, location="/new") if seen.path == "/" else "ok")
    assert project.run([{"http": {"url": server.url, "body": "a"}}]).code == 0
    assert (server.seen[1].method, server.seen[1].body) == sent


@pytest.mark.parametrize("pause", [0, 0.1])
@pytest.mark.parametrize("is_reset", [True, False])
def test_a_reply_with_no_length_must_end_with_a_clean_close(project, is_reset, pause):
    def reply(listener):
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhalf")
            time.sleep(pause)
            if is_reset:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=reply, args=[listener], daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        ran = project.run([{"http": url, "retries": 0}])
    expected = (1, "CONNECTION") if is_reset else (0, "half")
    assert (ran.code, (ran.only["error"] or {}).get("code") or ran.only["response"]) == expected
