"""The comparison of raw rows with what is trained, on the chat templates of real models and on random text."""

from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from tests.checks.fidelity.test_fidelity import THOUGHT, tool_chats
from tests.kit import assistant, facts, user
from trainguard import audit_data, clean

TOK = kit.tokenizer()
CODES = ("content-lost", "content-mangled", "content-repeated", "target-has-foreign-text", "mask-misplaced")
FAMILIES = [
    "deepseekv3",
    "gemma3",
    "glm4moe",
    "gptoss",
    "llama3_1",
    "mistral_v3",
    "phi4",
    "qwen2_5",
    "qwen3",
    "qwen3_coder",
    "smollm2",
]


def tokenizer_of(family):
    return kit.tokenizer(chat_template=(Path(trl.__file__).parent / "chat_templates" / f"{family}.jinja").read_text())


def differences(report):
    return [str(found) for found in report.findings if found.code in CODES] + list(report.crashed)


@kit.needs("new")
@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_real_template_drops_by_design_is_no_difference(family):
    earlier = assistant(f"<think>{THOUGHT}</think>Let me see.")
    rows = [{"messages": [user(b), earlier, user(q), assistant(a)]} for q, a, b in facts(8)]
    assert differences(audit_data(rows, tokenizer_of(family))) == []


@kit.needs("new")
@pytest.mark.parametrize("family", ["deepseekv3", "gemma3", "gptoss", "llama3_1", "qwen2_5", "qwen3_coder", "smollm2"])
def test_cleaned_tool_calls_arrive_under_a_real_template(family):
    cleaned = clean(tool_chats()[:8], tokenizer_of(family))
    assert len(cleaned.dataset) == 8 and differences(cleaned.report) == []


text = st.text(st.characters(codec="utf-8", exclude_characters="<["), min_size=1, max_size=60)


@given(st.lists(st.tuples(text, text), min_size=1, max_size=3))
def test_any_text_arrives_through_a_faithful_template(turns):
    chat = [message for asked, said in turns for message in (user("Q" + asked), assistant("A" + said))]
    assert differences(audit_data([{"messages": chat}] * 3, TOK)) == []
