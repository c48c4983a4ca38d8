"""`run` steps as Kubernetes Jobs."""

from ci_parallel.core.shapes import DATA, DURATION, TEXT, RunnerKind
from ci_parallel.runners.kubernetes.jobs import KubernetesRunner
from ci_parallel.runners.services import Config, Services

KIND = RunnerKind(
    "run",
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
