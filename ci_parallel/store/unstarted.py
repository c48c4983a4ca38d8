"""The records of a loop's items that were cancelled together, before they started."""

from collections.abc import Iterator, Sequence

from ci_parallel.core.keys import ANY_INDEX
from ci_parallel.core.results import UnstartedItems
from ci_parallel.store.record import Record, RecordEncoder

_ANY_INDEX = ANY_INDEX.encode()
_ANY_ITEM = b'"index":-1,"item":null'


def expand(
    templates: Sequence[bytes], items: UnstartedItems, encoder: RecordEncoder
) -> Iterator[bytes]:
    """The encoded templates, once for each item. This is ten times as fast as encoding each."""
    for position in items.positions:
        index = b"[%d]" % position
        item = b'"index":%d,"item":%b' % (position, encoder.encode_data(items.items[position]))
        for template in templates:
            yield template.replace(_ANY_INDEX, index).replace(_ANY_ITEM, item)


def range_fields(items: UnstartedItems, encoder: RecordEncoder) -> Record:
    """One record for all of them."""
    fields, positions = encoder.fields(items.template), items.positions
    return {
        "parent": items.template.key.removesuffix(ANY_INDEX),
        "first_index": positions[0],
        "last_index": positions[-1],
        "stride": positions.step,
        "count": len(positions),
        "jobs": items.jobs,
        **{name: fields[name] for name in ("status", "error", "cancelled_by", "reason")},
    }
