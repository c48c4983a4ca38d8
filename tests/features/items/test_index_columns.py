"""Tables as pandas and R write them, with an index column that has no name, or comments."""

import pytest

from ci_parallel.features.items.tables import read_table


@pytest.mark.parametrize(
    "text",
    [
        ",url\n0,a\n1,b\n2,c\n",
        '"","url"\r\n"1","a"\r\n"2","b"\r\n"3","c"\r\n',
        "\turl\n0\ta\n1\tb\n2\tc\n",
        "Links\n\n,url\n0,a\n1,b\n2,c\n",
    ],
)
def test_one_named_column(text):
    assert read_table(text, ",") == [{"url": "a"}, {"url": "b"}, {"url": "c"}]


def test_an_empty_value_is_still_a_row():
    assert read_table(",url\n0,\n1,b\n", ",") == [{"url": ""}, {"url": "b"}]
    assert read_table(",url\n0,\n", ",") == [{"url": ""}]


def test_comments_are_not_taken_for_the_header_of_one_column():
    with pytest.raises(ValueError, match="line 1 could be a comment"):
        read_table("# Exported: today\nurl\na\n", ",")
    assert read_table("#\n1\n", ",") == [{"#": "1"}]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ('"","x","y"\n"Mazda",1,2\n"Fiat",2,3\n', {"index": "Mazda", "x": "1", "y": "2"}),
        (",score,n\nalice,1,2\nbob,3,4\n", {"index": "alice", "score": "1", "n": "2"}),
        (",url\n2026-01-01,a\n2026-01-02,b\n", {"index": "2026-01-01", "url": "a"}),
        (",url\n1007,a\n2040,b\n", {"index": "1007", "url": "a"}),
        (",,url\n0,x,a\n0,y,b\n", {"index": "0", "index_2": "x", "url": "a"}),
        (",index,url\nx,7,a\n", {"index_2": "x", "index": "7", "url": "a"}),
    ],
)
def test_an_index_that_identifies_the_rows_is_kept(text, first):
    assert read_table(text, ",")[0] == first


def test_an_index_of_words_could_be_a_header_under_a_title():
    with pytest.raises(ValueError, match="line 1 could be a title, or a header"):
        read_table(",url\nhome,a\nshop,b\n", ",")
    assert read_table(",Links\n\nname,url\nhome,a\n", ",") == [{"name": "home", "url": "a"}]
