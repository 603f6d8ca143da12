"""The manual's examples run, its links lead somewhere, and its reference is the checks' own text."""

import re
from pathlib import Path

import pytest
import trl

import trainguard
from tests import kit
from tests.adapters.test_data_files import as_lines, saved
from tests.checks import snapshots
from tests.checks.scenarios import token_files
from trainguard.checks.support.registry import CHECKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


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
        "tokenised": kit.table(kit.chat_rows(tok)),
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
    for path, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
        if not target.exists() or (
            anchor and anchor not in [heading.lower().replace(" ", "-") for heading in headings]
        ):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_reference_matches_the_docstrings_and_the_snapshots(request):
    if not request.config.getoption("--update-snapshots"):
        stored = snapshots.REFERENCE.read_text(encoding="utf-8")
        assert stored == snapshots.reference_with_examples(), "run: tests/run --update-snapshots"
        assert stored.count("```text\n") == len(CHECKS)


def test_a_check_explains_only_codes_that_exist():
    assert {code for check in CHECKS.values() for code in check.explains} <= set(CHECKS)


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in trainguard.__all__ if f"`{name}" not in page] == []
