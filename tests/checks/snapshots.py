"""The whole text of each scenario's findings, as snapshots/TOPIC/NAME.txt beside its test.

The check reference takes its examples from here.
"""

import re
from pathlib import Path

from trainguard.cli.reference import reference

TESTS = Path(__file__).parents[1]
REFERENCE = TESTS.parent / "docs" / "checks.md"
# These checks need two processes, so their runs are in tests/runtime/test_ranks.py and not among the scenarios.
OF_TWO_RANKS = {
    "rank-crashed": "ranks/collator_crash",
    "replicas-diverge": "ranks/forward_bypasses_ddp",
    "ranks-repeat-rows": "ranks/loader_not_split",
}
# Only another package can trigger these, so their runs are in tests/frameworks/.
OF_FRAMEWORKS = {
    "template-of-another-model": "frameworks/plain_template_on_a_chat_model",
    "text-columns-misread": "frameworks/score_under_another_name",
    "texts-identical": "frameworks/negative_that_is_the_positive",
    "in-batch-duplicates": "frameworks/few_answers_for_many_questions",
    "nothing-to-contrast": "frameworks/one_pair_a_batch",
    "scores-out-of-range": "frameworks/scores_from_0_to_5",
    "mismatches-trained-as-matches": "frameworks/labeled_pairs_under_a_ranking_loss",
}
# Only an engine can trigger this, so its run is in tests/engines/.
OF_ENGINES = {"save-writes-no-weights": "engines/sharded_state_dict_and_no_checkpoint"}
OUTSIDE_SCENARIOS = {**OF_TWO_RANKS, **OF_ENGINES, **OF_FRAMEWORKS}


# These runs train long or fast enough for one CPU's rounding to change their figures.
_UNSTABLE_TOPICS = ("curve/", "drift/", "first_predictions/", "saved_runs/")


def comparable(name, text):
    return re.sub(r"-?\d[\d.,]*(e[+-]\d+)?", "#", text) if name.startswith(_UNSTABLE_TOPICS) else text


def read(folder, name):
    """A run with no finding has no file."""
    path = folder / f"{name}.txt"
    return path.read_text(encoding="utf-8") if path.exists() else ""


def write(folder, name, text):
    path = folder / f"{name}.txt"
    if text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    else:
        path.unlink(missing_ok=True)


def stored():
    """The text of every snapshot, by its name."""
    paths = TESTS.glob("**/snapshots/*/*.txt")
    return {f"{path.parent.name}/{path.stem}": path.read_text(encoding="utf-8") for path in paths}


def examples():
    """For each check, the text of its finding in the first run that shows it."""
    from tests.checks.scenarios import all_scenarios

    runs = [
        *OUTSIDE_SCENARIOS.items(),
        *((one.codes[0], one.path) for one in all_scenarios() if one.severity is not None),
    ]
    found, texts = {}, stored()
    for code, name in runs:
        for finding in texts.get(name, "").strip().split("\n\n"):
            if re.match(rf"\w+\[{code}\]", finding):
                found.setdefault(code, finding)
    return found


def reference_with_examples():
    return reference(examples())
