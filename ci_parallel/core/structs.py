"""`replace` for msgspec's structs, with its field names and types checked."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # This function takes the same arguments as msgspec's, and mypy checks them only for this one.
    from dataclasses import replace
else:
    from msgspec.structs import replace

__all__ = ["replace"]
