"""A loopback server that costs as little as it can, so that the client is what gets measured.

/wait/MS answers late; /limited allows 20 requests in each second; /long gives 50 KB;
/items/BYTES gives a JSON list of that size; the rest answer at once.
"""

import asyncio
import json
import re
import time


def reply(body: bytes) -> bytes:
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


def completion(text: str) -> bytes:
    message = {"role": "assistant", "content": text}
    body = json.dumps(
        {
            "id": "1",
            "object": "chat.completion",
            "created": 0,
            "model": "m",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10},
        }
    ).encode()
    return reply(body)


OK = completion("ok")
LONG = completion("word " * 10_000)
SLOW_DOWN = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
PER_SECOND = 20


class Connection(asyncio.Protocol):
    second = served = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.data = transport, b""

    def data_received(self, data: bytes) -> None:
        self.data += data
        head, complete, body = self.data.partition(b"\r\n\r\n")
        length = LENGTH.search(head)
        if complete and len(body) >= (int(length[1]) if length else 0):
            self.data = b""
            self.answer(head.split(b" ", 2)[1])

    def answer(self, path: bytes) -> None:
        if path.startswith(b"/wait/"):
            asyncio.get_running_loop().call_later(int(path[6:]) / 1000, self.transport.write, OK)
        elif path.startswith(b"/items/"):
            self.transport.write(reply(b"[" + b"{}," * (int(path[7:]) // 3) + b"{}]"))
        elif path.startswith(b"/limited"):
            second = int(time.monotonic())
            Connection.served = Connection.served + 1 if second == Connection.second else 1
            Connection.second = second
            self.transport.write(OK if Connection.served <= PER_SECOND else SLOW_DOWN)
        else:
            self.transport.write(LONG if path.startswith(b"/long") else OK)


async def main() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
