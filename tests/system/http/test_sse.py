from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.system.http.messages import EventParser
from tests.support.chunks import CUTS, cut


@given(
    st.lists(st.text(st.characters(exclude_characters="\r", exclude_categories=["Cs"]))),
    st.sampled_from(["\n", "\r", "\r\n"]),
    CUTS,
)
def test_server_sent_events(payloads, newline, points):
    stream = "".join(
        ": ping\nevent: x\n" + "".join(f"data: {line}\n" for line in one.split("\n")) + "\n"
        for one in payloads
    )
    parser = EventParser()
    chunks = cut(stream[:-1].replace("\n", newline).encode(), points)
    assert [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish() == payloads
