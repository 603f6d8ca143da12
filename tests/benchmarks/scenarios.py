"""The table of faults caught and healthy runs left quiet, from the project's own scenarios."""

import io
import os
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout

from tests import kit
from tests.checks.scenarios import SCENARIOS


def holds(scenario):
    here = os.getcwd()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        os.chdir(folder)
        try:
            report, _ = scenario.play()
        except Exception:
            return False
        finally:
            os.chdir(here)
    if scenario.severity is None:
        return not kit.codes(report.findings)
    return (scenario.codes[0], scenario.severity) in [(found.code, found.severity) for found in report.findings]


def table():
    tried, held = Counter(), Counter()
    for scenario in filter(lambda one: kit.has_stack(one.stack), SCENARIOS):
        keys = [(topic, scenario.severity is None) for topic in (scenario.topic.replace("_", " "), "all")]
        tried.update(keys)
        held.update(keys * holds(scenario))
    print("The project's own scenarios, written with the checks. They are not an independent sample.\n")
    print("| Scenarios | Faults named | Healthy runs quiet |\n|---|---|---|")
    for topic in sorted({topic for topic, _ in tried}, key=lambda topic: (topic == "all", topic)):
        print(
            f"| {topic} | {held[topic, False]} of {tried[topic, False]} | {held[topic, True]} of {tried[topic, True]} |"
        )
