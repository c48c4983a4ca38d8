from hypothesis import given

from ci_parallel.runners.kubernetes.streams import Untangler
from tests.support.chunks import CUTS, cut


@given(CUTS)
def test_a_pods_log(points):
    class Streams:
        out = err = b""

        def feed(self, stdout, stderr=b""):
            self.out, self.err = self.out + stdout, self.err + stderr

        def close(self):
            pass

    untangler = Untangler("<t>", streams := Streams())
    for chunk in cut(b"<t>B\nout <<t>Eerr <\n1\n<t>0a=b\n<t>3# hi\n<t", points):
        untangler.feed(chunk)
    untangler.finish()
    assert (streams.out, streams.err, untangler.files) == (
        b"out <1\n<t",
        b"err <\n",
        ["a=b\n", "", "", "# hi\n"],
    )
