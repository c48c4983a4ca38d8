import importlib
import pkgutil
import re

import ci_parallel
from ci_parallel.core.regexes import lazy_regex


def test_it_takes_flags():
    assert lazy_regex("a", re.IGNORECASE).sub("b", "aA") == "bb"


def test_each_of_ours_compiles():
    names = [one.name for one in pkgutil.walk_packages(ci_parallel.__path__, "ci_parallel.")]
    values = [one for name in names for one in vars(importlib.import_module(name)).values()]
    patterns = [one.pattern for one in values if type(one) is type(lazy_regex(""))]
    assert len(patterns) > 50
