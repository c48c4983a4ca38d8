"""A title is never taken for the header of a table, nor the header for a title."""

import pytest

from ci_parallel.features.items.tables import read_table


@pytest.mark.parametrize(
    "text",
    [
        "url,\nhttp://a,check this\nhttp://b,\n",
        "url,\nhttp://a,\nhttp://b,check this\nhttp://c,\n",
        "url,\nhttp://a,\n,\nhttp://b,check this\nhttp://c,\n",
        "name,,\nalice,1,x\nbob,2,y\n",
        "Full name,\nalice,absent\nbob,2\n",
        "fruit,\napple,red\npear,green\n",
        "email\na@x.org;b@x.org\nc@x.org;d@x.org\n",
        "cmd\nls | wc\ncat a | wc\n",
        "firm\nAcme, Inc\nBolt, Ltd\n",
    ],
)
def test_a_header_with_one_name_is_not_skipped(text):
    with pytest.raises(ValueError, match="line 1 could be a title, or a header with one name"):
        read_table(text, ",")


@pytest.mark.parametrize(
    "text",
    [
        "Report,2026\n,\nid,a\n1,2\n",
        "Report,2026,\n,,\nid,a,b\n1,2,3\n",
        "Date,2026-01-01\n\nid,a\n1,2\n",
        "Report,final\n\nfruit,colour\napple,red\n",
        "Report,2026\nAuthor,Bob\n,\nid,a\n1,2\n",
    ],
)
def test_a_title_of_two_cells_is_not_the_header(text):
    with pytest.raises(ValueError, match="line 1 could be the header, or a title"):
        read_table(text, ",")


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("Report\nx,y\n1,2\n", {"x": "1", "y": "2"}),
        ("Staff,\nname,team\nalice,red\n", {"name": "alice", "team": "red"}),
        ("Build status\nid;n\n1;2\n", {"id": "1", "n": "2"}),
        ("Title\nid,a\n1,2\n", {"id": "1", "a": "2"}),
        ("Stock\n\nfruit,colour\napple,red\n", {"fruit": "apple", "colour": "red"}),
        ("x,y\n,\n1,2\n3,4\n", {"x": "1", "y": "2"}),
        ("name,team\n\nalice,red\nbob,blue\n", {"name": "alice", "team": "red"}),
        ("x,y\r\r\na,b\r\r\nc,d\r\r\n", {"x": "a", "y": "b"}),
        ('"x\nx",y\na,b\nc,d\n', {"x\nx": "a", "y": "b"}),
        ('cmd\n"ls | wc"\n"cat a | wc"\n', {"cmd": "ls | wc"}),
    ],
)
def test_a_clear_header_is_found(text, first):
    assert read_table(text, ",")[0] == first
