"""`run` steps as Kubernetes Jobs."""

from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import DATA, DURATION, TEXT, RunnerType
from ci_parallel.runners.kubernetes.jobs import KubernetesRunner
from ci_parallel.runners.services import Config, Services

RUNNER_TYPE = RunnerType(
    Kind.RUN,
    {
        "image": TEXT,
        "namespace": TEXT,
        "kubeconfig": TEXT,
        "resources": DATA,
        "pod": DATA,
        "pending_timeout": DURATION,
    },
    required=("image",),
)


def create(config: Config, services: Services) -> KubernetesRunner:
    return KubernetesRunner(config, services)
