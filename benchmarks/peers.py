"""What one would write instead: `python peers.py KIND COUNT LIMIT [URL]`. None keeps a log."""

import asyncio
import sys
from collections.abc import Awaitable, Callable


async def fan_out(job: Callable[[int], Awaitable[object]], count: int, limit: int) -> None:
    numbers, results = iter(range(count)), {}

    async def worker() -> None:
        for number in numbers:
            results[number] = await job(number)

    await asyncio.gather(*(worker() for _ in range(limit)))


def body(number: int) -> dict[str, object]:
    return {"model": "m", "messages": [{"role": "user", "content": f"Say {number}"}]}


async def main(kind: str, count: int, limit: int, url: str) -> None:
    if kind == "subprocess":

        async def echo(number: int) -> object:
            process = await asyncio.create_subprocess_exec(
                "bash", "-c", f"echo {number}", stdout=asyncio.subprocess.PIPE
            )
            return await process.communicate()

        await fan_out(echo, count, limit)
    elif kind == "sdk":
        import openai

        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            await fan_out(
                lambda number: client.chat.completions.create(**body(number)), count, limit
            )
    else:
        import aiohttp

        async with aiohttp.ClientSession() as session:

            async def ask(number: int) -> object:
                request = (
                    session.get(f"{url}/{number}")
                    if kind == "get"
                    else session.post(f"{url}/chat/completions", json=body(number))
                )
                async with request as response:
                    return await response.json()

            await fan_out(ask, count, limit)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), "".join(sys.argv[4:])))
