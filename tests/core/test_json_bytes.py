import json

from ci_parallel.core.values import dumps


def test_json_is_always_valid_utf8():
    assert json.loads(dumps(["\ud800", 2**70, "é"]).decode()) == ["?", 2**70, "é"]
