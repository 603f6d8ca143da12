"""The whole text of each scenario's findings, as TOPIC/NAME.txt. The check reference takes its examples from here."""

from pathlib import Path

from trainguard.cli.explain import reference

FOLDER = Path(__file__).parent
REFERENCE = FOLDER.parents[2] / "docs" / "checks.md"
# It needs two processes, so it is not among the scenarios.
RANK_CRASHED = "ranks/collator_crash"


def read(name):
    """A run with no finding has no file."""
    path = FOLDER / f"{name}.txt"
    return path.read_text(encoding="utf-8") if path.exists() else ""


def write(name, text):
    path = FOLDER / f"{name}.txt"
    path.parent.mkdir(exist_ok=True)
    if text:
        path.write_text(text, encoding="utf-8")
    else:
        path.unlink(missing_ok=True)


def stored_names():
    return {f"{path.parent.name}/{path.stem}" for path in FOLDER.glob("*/*.txt")}


def reference_with_examples():
    """The example of a check is the finding of its first scenario."""
    from tests.checks.scenarios import SCENARIOS

    examples = {"rank-crashed": read(RANK_CRASHED).strip()}
    for scenario in SCENARIOS:
        if scenario.severity is not None:
            (code,) = scenario.codes
            findings = read(scenario.path).strip().split("\n\n")
            examples.setdefault(
                code, next((one for one in findings if one.startswith(f"{scenario.severity}[{code}]")), "")
            )
    return reference(examples)
