from hypothesis import given

from ci_parallel.runners.kubernetes.manifests import LogDemuxer
from tests.support.chunks import CUTS, cut


@given(CUTS)
def test_a_pods_log(points):
    class Streams:
        out = err = b""

        def feed(self, stdout, stderr=b""):
            self.out, self.err = self.out + stdout, self.err + stderr

        def close(self):
            pass

    demuxer = LogDemuxer("<t>", streams := Streams())
    for chunk in cut(b"<t>B\nout <<t>Eerr <\n1\n<t>0a=b\n<t>3# hi\n<t", points):
        demuxer.feed(chunk)
    demuxer.finish()
    assert (streams.out, streams.err, demuxer.files) == (
        b"out <1\n<t",
        b"err <\n",
        ["a=b\n", "", "", "# hi\n"],
    )
