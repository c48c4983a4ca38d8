"""`run` steps as Kubernetes Jobs."""

from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import DATA, DURATION, TEXT, RunnerType
from ci_parallel.runners.kubernetes.jobs import KubernetesRunner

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


create = KubernetesRunner
