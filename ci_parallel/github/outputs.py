"""A step's outputs: each within GitHub's limits, and each JSON one valid and on one line."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from ci_parallel.core.errors import Code, Failure
from ci_parallel.core.outcome import Outcome
from ci_parallel.core.results import Status
from ci_parallel.core.usage import Spending
from ci_parallel.core.values import Json
from ci_parallel.github.commands import escape_commands_in_json
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.results_file import pieces_of_values
from ci_parallel.system.jsonio import dumps

# Later steps take outputs through `env:`, where Linux rejects 128 KiB.
LARGEST_OUTPUT = 100 * 1024


class Places(Struct, frozen=True):
    results_file: str = ""
    turn_log: str = ""
    artifact_name: str = ""


def outputs_of(
    outcome: Outcome, places: Places, encoder: RecordEncoder
) -> tuple[dict[str, str], list[str]]:
    """The outputs, and a warning for each that had to be cut."""
    warnings = []

    def bounded(name: str, pieces: Iterable[bytes]) -> str:
        text = b""
        for piece in pieces:
            text += escape_commands_in_json(piece)  # a later step may well print it
            if len(text) > LARGEST_OUTPUT:
                warnings.append(
                    f"the output '{name}' is past 100 KiB; read {places.results_file} instead"
                )
                return dumps({"truncated": True, "file": places.results_file}).decode()
        return text.decode()

    def listed(name: str, keys: Sequence[str]) -> str:
        kept = list(keys)
        while len(dumps(kept)) > LARGEST_OUTPUT:
            kept = kept[: len(kept) * 9 // 10]
        if len(kept) < len(keys):
            warnings.append(
                f"the output '{name}' has only the first {len(kept):,} keys; "
                f"read {places.results_file}"
            )
        return dumps(kept).decode()

    overridable = _overridable(outcome.spent, outcome.reused_count, listed("flaky", outcome.flaky))
    taken = {name.lower() for name in outcome.outputs}
    values = pieces_of_values(outcome.steps, encoder, by_id=True, is_data=True)
    outputs = {
        # A plan may have outputs of these names, and then those win.
        **{name: text for name, text in overridable.items() if name not in taken},
        **{name: text for name, text in _own_outputs(outcome, encoder).items() if _fits(text)},
        **_common(outcome.status, outcome.error, outcome.counts, outcome.total, places),
        "results": bounded("results", values),
        "outputs": bounded(
            "outputs", [encoder.encode_data(_without_secrets(outcome.outputs, encoder))]
        ),
        "failed": listed("failed", [failure.result.key for failure in outcome.failures]),
    }
    return outputs, warnings


def outputs_of_no_run(status: Status, code: Code) -> dict[str, str]:
    counts = {str(one): 0 for one in Status}
    common = _common(status, Failure(code, ""), counts, Spending(), Places())
    return {
        **common,
        **_overridable(Spending(), 0, "[]"),
        "results": "{}",
        "outputs": "{}",
        "failed": "[]",
    }


def unusable_output(outcome: Outcome, encoder: RecordEncoder) -> Failure | None:
    """A job that took a cut or masked value for the true one would go wrong quietly."""
    for name, value in outcome.outputs.items():
        if encoder.holds_secret(value):
            return Failure(
                Code.MASKED,
                f"the plan's output '{name}' holds a secret, which later steps would get as ***; "
                "remove it, and have the job write the value to $GITHUB_ENV instead",
            )
    for name, text in _own_outputs(outcome, encoder).items():
        if not _fits(text):
            return Failure(
                Code.TOO_LARGE,
                f"the plan's output '{name}' is past the 100 KiB that a step's output may have; "
                "remove it, and read results.json from the artifact instead",
            )
    return None


def _own_outputs(outcome: Outcome, encoder: RecordEncoder) -> dict[str, str]:
    return {
        name: value
        if isinstance(value, str)
        else escape_commands_in_json(encoder.encode_data(value)).decode()
        for name, value in _without_secrets(outcome.outputs, encoder).items()
    }


def _without_secrets(outputs: Mapping[str, Json], encoder: RecordEncoder) -> dict[str, Json]:
    return {name: value for name, value in outputs.items() if not encoder.holds_secret(value)}


def _fits(text: str) -> bool:
    return len(text.encode(errors="replace")) <= LARGEST_OUTPUT


def _overridable(spent: Spending, reused_count: int, flaky: str) -> dict[str, str]:
    return {
        "spent": dumps(spent.figures).decode(),
        "reused-count": str(reused_count),
        "flaky": flaky,
    }


def _common(
    status: Status, error: Failure | None, counts: dict[str, int], usage: Spending, places: Places
) -> dict[str, str]:
    return {
        "status": status.value,
        "error-code": error.code.value if error else "",
        "counts": dumps(counts).decode(),
        "usage": dumps(usage.figures).decode(),
        "results-file": places.results_file,
        "turn-log": places.turn_log,
        "artifact-name": places.artifact_name,
    }
