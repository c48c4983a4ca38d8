from hypothesis import given

from ci_parallel.system.process.capture import MaskWatcher
from ci_parallel.system.redaction import Secrets
from tests.support.chunks import CUTS, cut


@given(CUTS)
def test_masks(points):
    secrets, data = (
        Secrets(),
        b"x ::add-mask::not-this\n ::add-mask::one%0Atwo-line\r\n::add\n::add-mask::last",
    )
    watcher = MaskWatcher(secrets)
    assert b"".join(map(watcher.feed, cut(data, points))) + watcher.feed(b"", final=True) == data
    assert secrets.redact("not-this one\ntwo-line two-line last") == "not-this *** *** ***"
