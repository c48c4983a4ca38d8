"""A loopback HTTP server in a thread, that counts what is in flight and sees connections close."""

import asyncio
import inspect
import json
import ssl
import threading
import time
from dataclasses import dataclass

import trustme
from aiohttp import web

from ci_parallel.plan.providers import PROVIDERS


@dataclass
class Seen:
    method: str
    # As it was sent, with its query.
    target: str
    path: str
    query: dict
    headers: dict
    body: bytes
    at: float
    request: web.BaseRequest

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def prompt(self):
        return self.json["messages"][-1]["content"]


class Server:
    """`handler` takes a Seen and gives a response, a string, or JSON; it may be async."""

    def __init__(self, handler, tls=None):
        self.handler = handler
        self.seen = []
        self._transports = set()
        self.in_flight = self.peak = self.dropped = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = self._call(self._start(tls))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def paths(self):
        return [seen.path for seen in self.seen]

    def close(self):
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _start(self, tls):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
        return self._runner.addresses[0][1]

    async def _stop(self):
        for transport in self._transports:
            transport.abort()
        await self._runner.cleanup()
        await asyncio.sleep(0.01)  # a transport closes its socket on a later turn of the loop

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = await request.content.read() if request.method != "CONNECT" else b""
        seen = Seen(
            request.method,
            request.raw_path,
            request.path,
            dict(request.query),
            headers,
            body,
            time.monotonic(),
            request,
        )
        self.seen.append(seen)
        self._transports.update(filter(None, [request.transport]))
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            answer = self.handler(seen)
            answer = await answer if inspect.isawaitable(answer) else answer
        except asyncio.CancelledError:
            self.dropped += 1
            raise
        finally:
            self.in_flight -= 1
        if isinstance(answer, web.StreamResponse):
            return answer
        return web.Response(text=answer) if isinstance(answer, str) else web.json_response(answer)


def tls_for(name, ca_path):
    """A server's context, with a certificate from a new CA, which is written to `ca_path`."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(tls)
    authority.cert_pem.write_to_path(ca_path)
    return tls


def status(code, body="", **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return web.Response(
        status=code, text=body if isinstance(body, str) else json.dumps(body), headers=headers
    )


def in_turn(*answers):
    """A handler that gives each answer once, and then the last one for ever."""
    remaining = list(answers)

    def handler(seen):
        answer = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        if isinstance(answer, web.Response):
            return web.Response(status=answer.status, body=answer.body, headers=answer.headers)
        return answer(seen) if callable(answer) else answer

    return handler


async def never(seen):
    await asyncio.sleep(3600)


def hang_up(seen):
    seen.request.transport.abort()
    return status(500)


def completion(text, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def reply(seen, text):
    """The text as an answer in the API that was asked."""
    if seen.path != "/v1/messages":
        return completion(text)
    usage = {"input_tokens": 7, "output_tokens": 3}
    return {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn", "usage": usage}


def providers_at(url):
    """The variables that send every `model: PROVIDER/NAME` to one server."""
    return {provider.url_variables[0]: url for provider in PROVIDERS.values()}


def echo(seen):
    return completion(f"re: {seen.prompt}")


def events(*payloads):
    """A handler that streams each payload as a server-sent event, in small chunks."""

    async def handler(seen):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(seen.request)
        await response.write(b": ping\r\n\r\n")
        for payload in payloads:
            line = (
                f"data: {payload if isinstance(payload, str) else json.dumps(payload)}\n\n".encode()
            )
            await response.write(line[:9])
            await response.write(line[9:])
        return response

    return handler
