"""The manual's examples run, its links lead somewhere, and its reference is the checks' own text."""

import re
from functools import cache
from pathlib import Path

import pytest
import trl

import trainguard
from tests import kit
from tests.checks import snapshots
from tests.checks.token_files import test_token_files as token_files
from tests.cli.test_commands import call
from tests.data_files.test_reading import as_lines, saved
from trainguard.cli.reference import MOMENTS, anchor_of, when_it_runs
from trainguard.core.registry import all_checks
from trainguard.runtime.watcher import Phase, all_watchers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@cache
def anchors(page):
    return [anchor_of(heading) for heading in re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)]


@kit.needs("new")
@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_the_examples_run(page, own_checks):
    tok, chats = kit.tokenizer(), kit.table(kit.chats())
    saved("train.jsonl", as_lines(kit.chats()))
    token_files.raw(token_files.tokens())
    names = {
        "model": kit.llama(tok),
        "tokenizer": tok,
        "args": kit.arguments(),
        "tokenized": kit.table(kit.chat_rows(tok)),
    }
    names.update(chats=chats, data=chats, sft_config=kit.arguments(trl.SFTConfig), SFTTrainer=trl.SFTTrainer)
    if page.name == "README.md":
        names["args"] = names["sft_config"]
        saved_model = Path("model")
        names["model"].save_pretrained(saved_model)
        tok.save_pretrained(saved_model)
        names["model"] = str(saved_model)
    given = set(names)
    for example in examples(page):
        exec(example, names)
    assert set(names) & set(trainguard.__all__) - given


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_reference_matches_the_docstrings_and_the_snapshots(request):
    if not request.config.getoption("--update-snapshots"):
        stored = snapshots.REFERENCE.read_text(encoding="utf-8")
        assert stored == snapshots.reference_with_examples(), "run: tests/run --update-snapshots"


def test_every_check_has_its_index_line_its_moments_an_example_and_a_fix():
    index, details = snapshots.reference_with_examples().split("\n## Checks from A to Z\n\n")
    entries = dict(re.findall(r"^### (\S+)\n(.*?)(?=^### |\Z)", details, re.MULTILINE | re.DOTALL))
    assert set(entries) == set(all_checks())
    for code, entry in entries.items():
        assert re.search(rf"^\| \[{code}\]\(#{code}\) \| \w+ \| \S.*\. \|$", index, re.MULTILINE), code
        assert "**In a run:**" in entry or "**Without training:**" in entry, code
        assert re.search(rf"```text\n\w+\[{code}\]: ", entry), code
        assert re.search(r"^\*\*Fix:\*\* \S", entry, re.MULTILINE), code


def test_each_kind_of_facts_names_its_moments_and_its_watchers_phase_is_among_them():
    for kind in {check.reads for check in all_checks().values()}:
        assert kind.moments and set(kind.moments) <= set(MOMENTS), kind
    for watcher in all_watchers():
        if watcher.phase in (Phase.SETUP, Phase.RESUME, Phase.STEP, Phase.SAVE, Phase.EPOCH, Phase.END):
            for kind in getattr(watcher, "gives", ()):
                assert {watcher.phase.name.lower(), "first_rows", "own_loop"} & set(kind.moments), (watcher, kind)


def test_a_check_runs_only_where_its_options_let_it():
    anywhere, on_whole_data, of_tags = (
        " ".join(when_it_runs(all_checks()[code]).values())
        for code in ("token-id-out-of-range", "double-bos", "tags-not-aligned")
    )
    for words in ("on each batch", "on each eval batch", "audit_batch"):
        assert words in anywhere and words not in on_whole_data
    assert (
        "on each batch" not in when_it_runs(all_checks()["answer-not-attended"])["In a run"]
    )  # one batch is too noisy
    assert "trainguard check" in on_whole_data and "trainguard check" not in of_tags


def test_explain_says_when_a_check_runs_even_of_your_own(own_checks):
    @trainguard.check("too-many-steps")
    def too_many_steps(schedule: trainguard.ScheduleFacts):
        """Our budget is 1,000 steps."""

    assert re.search(r"In a run: +before step 1\n", call("explain", "too-many-steps").stdout)
    assert re.search(r"Without training: +trainguard doctor\n", call("explain", "loss-climbs").stdout)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


def test_a_check_explains_only_codes_that_exist():
    assert {code for check in all_checks().values() for code in check.explains} <= set(all_checks())


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in trainguard.__all__ if f"`{name}" not in page] == []
