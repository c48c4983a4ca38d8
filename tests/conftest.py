import os
import signal
import socket

import pytest
from hypothesis import HealthCheck, settings

from ci_parallel.system.process.resources import usable_cpus
from tests.support.actions_services import ActionsServices
from tests.support.project import Project
from tests.support.server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=20)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=300)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a timeout or a child, so one worker for each core leaves cores idle."""
    return min(2 * usable_cpus() + 1, 16)


@pytest.fixture(autouse=True, scope="session")
def _isolated_from_the_caller(tmp_path_factory):
    """A repository above the temporary directory, or `nohup`, must not change what is tested."""
    os.environ["GIT_CEILING_DIRECTORIES"] = str(tmp_path_factory.getbasetemp().resolve())
    # Children inherit an ignored signal, but get the default for one that has a handler.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)


@pytest.fixture
def project(tmp_path, request):
    (tmp_path / "work").mkdir()
    forks = not (request.path.parent.name == "real" or os.environ.get("WITHOUT_FORKS"))
    project = Project((tmp_path / "work").resolve(), forks=forks)
    yield project
    project.close()


@pytest.fixture
def serve():
    servers = []

    def start(handler, **options):
        servers.append(Server(handler, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def services(serve):
    mock = ActionsServices(serve)
    yield mock
    assert mock.violations == []


@pytest.fixture
def closed_port():
    """Bound but not listening, so that nobody else can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where all that the tests need has been provided, a skip would hide an error."""
    report = yield
    if report.skipped and os.environ.get("SKIP_IS_FAILURE"):
        report.outcome = "failed"
    return report
