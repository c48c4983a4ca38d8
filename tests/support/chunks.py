"""Cuts a stream anywhere, since what comes of it must not depend on that."""

from itertools import pairwise

from hypothesis import strategies as st

CUTS = st.lists(st.integers(0, 200), max_size=30)


def cut(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]
