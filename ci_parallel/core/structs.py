"""`replace` for msgspec's structs, with its field names and types checked."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # It takes the same arguments, and mypy checks them only for this one.
    from dataclasses import replace
else:
    from msgspec.structs import replace

__all__ = ["replace"]
