"""Callbacks for descriptors that can be read."""

import asyncio
import os
from contextlib import closing

from ci_parallel.system.process.child import Readers


def test_a_descriptor_is_not_given_the_event_of_a_closed_one_with_its_number():
    pipes, calls = [os.pipe() for _ in range(3)], []
    (first, _), (second, _), (silent, _) = pipes

    async def main():
        def replace_second():
            readers.remove(first)
            readers.remove(second)
            os.dup2(silent, second)
            readers.add(second, lambda: calls.append("silent"))
            calls.append("first")

        with closing(Readers()) as readers:
            readers.add(first, replace_second)
            readers.add(second, lambda: calls.append("second"))
            for _, end in pipes[:2]:
                os.write(end, b".")
            while not calls:
                await asyncio.sleep(0)

    asyncio.run(main())
    for descriptor in sum(pipes, ()):
        os.close(descriptor)
    assert calls == ["first"]
