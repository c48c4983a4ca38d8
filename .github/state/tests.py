"""A test runner for shards.yml. It takes the path of its report, and one name for each test."""

import os
import sys
import time
from xml.etree.ElementTree import Element, ElementTree, SubElement

report, *files = sys.argv[1:]
fails = os.environ["FAIL_ONCE"] == "true" and os.environ["GITHUB_RUN_ATTEMPT"] == "1"
suite = Element("testsuite")
for file in files:
    seconds = 5 if file == "slow.py" else 0.01
    time.sleep(seconds)
    case = SubElement(suite, "testcase", name=file, file=file, time=str(seconds))
    if file == "flaky.py" and fails:
        SubElement(case, "failure", message='This is on purpose. Press "Re-run failed jobs".')
ElementTree(suite).write(report)
sys.exit(suite.find("*/failure") is not None)
