"""A request in its two forms: as it is sent, and as it is stored and shown."""

from collections.abc import Mapping

from ci_parallel.core.values import Json

# Among a sub-plan's names: those of its inputs whose values come from variables.
INPUTS_FROM_VARIABLES = "<inputs from variables>"


class NamedRequest(dict[str, Json]):
    """The true request of a job whose templates read variables.

    It carries its other form with it, so that no runner that wraps another can lose that.
    """

    def __init__(self, request: Mapping[str, Json], changed: Mapping[str, Json]) -> None:
        super().__init__(request)
        # It has `{{ env.NAME }}` where the request has that variable's value.
        self.shown = {**request, **changed}


def shown(request: dict[str, Json]) -> dict[str, Json]:
    return request.shown if isinstance(request, NamedRequest) else request
