from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.system.substrings import SubstringSet


@given(
    st.sets(st.text("ab", min_size=1, max_size=12).map(str.encode), min_size=33, max_size=50),
    st.text("abc", max_size=60).map(str.encode),
)
def test_the_index_of_many_strings_finds_what_a_plain_search_finds(members, data):
    strings = SubstringSet()
    for member in members:
        strings.add(member)
    expected = [
        (at, at + len(one))
        for one in members
        for at in range(len(data))
        if data.startswith(one, at)
    ]
    assert sorted(strings.find(data)) == sorted(expected)
    assert strings.occurs_in(data) == bool(expected)
    incomplete = [
        at
        for at in range(len(data))
        for one in members
        if one.startswith(data[at:]) and one != data[at:]
    ]
    assert strings.incomplete_from(data) == min(incomplete, default=len(data))
