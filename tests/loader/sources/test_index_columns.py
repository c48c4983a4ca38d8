"""Tables as pandas and R write them, with an index column that has no name, or comments."""

import pytest

from ci_parallel.loader.sources.tables import read_table


@pytest.mark.parametrize(
    "text",
    [
        ",url\n0,a\n1,b\n2,c\n",
        '"","url"\r\n"1","a"\r\n"2","b"\r\n"3","c"\r\n',
        "\turl\n0\ta\n1\tb\n2\tc\n",
        ",,url\n0,x,a\n0,y,b\n1,x,c\n",
        ",url\n2026-01-01,a\n2026-01-02,b\n2026-01-03,c\n",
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


def test_several_named_columns():
    assert read_table(",name,url\nx,home,a\n", ",") == [{"name": "home", "url": "a"}]


def test_an_index_of_words_could_be_a_header_under_a_title():
    with pytest.raises(ValueError, match="line 1 could be a title, or a header"):
        read_table(",url\nhome,a\nshop,b\n", ",")
    assert read_table(",Links\n\nname,url\nhome,a\n", ",") == [{"name": "home", "url": "a"}]
