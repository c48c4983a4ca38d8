import pytest

from tests.support.server import echo
from tests.support.workflows import Workflow


@pytest.fixture
def workflow(project, services):
    return Workflow(project, services)


@pytest.fixture
def model(serve):
    """A model server. `model.plan(steps)` is a plan whose prompts go to it."""
    server = serve(echo)
    runner = {"type": "openai", "url": server.url, "model": "m"}
    server.plan = lambda steps: {"runners": {"ai": runner}, "steps": steps}
    return server
