"""The records of a loop's items that were cancelled together, before they started."""

from collections.abc import Iterator, Sequence
from typing import Annotated, TypedDict

from ci_parallel.core.events import ItemsCancelled
from ci_parallel.core.keys import ANY_INDEX
from ci_parallel.core.results import Status, UnstartedItems
from ci_parallel.core.times import format_moment
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.field_types import Context, Count, Keyword, Safe
from ci_parallel.store.record import ErrorRecord, EventRecord, error_record

_ANY_INDEX = ANY_INDEX.encode()
_ANY_ITEM = b'"index":-1,"item":null'


class RangeRecord(TypedDict):
    """Stands for all the items, where there are too many for a record each."""

    parent: Safe[str]
    first_index: Count
    last_index: Count
    stride: Count
    count: Count
    jobs: Count
    status: Safe[Annotated[str, Keyword("const", "cancelled")]]
    error: ErrorRecord
    cancelled_by: Safe[str]
    reason: Context[str]


class ItemsCancelledRecord(EventRecord, RangeRecord):
    pass


def expand(
    templates: Sequence[bytes], items: UnstartedItems, encoder: RecordEncoder
) -> Iterator[bytes]:
    """The encoded templates, once for each item. This is ten times as fast as encoding each."""
    for position in items.positions:
        index = b"[%d]" % position
        item = b'"index":%d,"item":%b' % (position, encoder.encode_data(items.items[position]))
        for template in templates:
            yield template.replace(_ANY_INDEX, index).replace(_ANY_ITEM, item)


def range_record(items: UnstartedItems) -> RangeRecord:
    template, positions = items.template, items.positions
    assert template.error
    assert template.stop
    return {
        "parent": template.key.removesuffix(ANY_INDEX),
        "first_index": positions[0],
        "last_index": positions[-1],
        "stride": positions.step,
        "count": len(positions),
        "jobs": items.jobs,
        "status": Status.CANCELLED,
        "error": error_record(template.error),
        "cancelled_by": template.stop.by,
        "reason": template.stop.reason.value,
    }


def items_cancelled_record(event: ItemsCancelled) -> ItemsCancelledRecord:
    return {"at": format_moment(event.at), "event": "items_cancelled", **range_record(event.items)}
