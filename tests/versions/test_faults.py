"""Faults whose evidence lies elsewhere in each release of TRL."""

import pytest
import transformers as hf

from tests import kit
from tests.versions.build import build, by_length, chat_rows, grpo, needs_trl
from trainguard import TrainGuard, TrainGuardError, audit
from trainguard.hf.compat import is_at_least

SYSTEM = "You answer questions about the timetable of a shipping line."
WITHOUT_SYSTEM = kit.CHATML.replace("in messages %}", "in messages if m['role'] != 'system' %}")
TRAINERS = ["SFT", "DPO", "KTO", "Reward"]


def findings_of(trainer):
    return {finding.code: finding for finding in audit(trainer).findings if finding.severity != "info"}


def stop_of(make_trainer):
    with pytest.raises(TrainGuardError) as stop:
        make_trainer(TrainGuard()).train()
    (finding,) = stop.value.findings
    return finding


@pytest.mark.parametrize("name", TRAINERS)
def test_a_guarded_trainer_names_a_turn_that_the_template_drops(name):
    tok = kit.tokenizer(chat_template=WITHOUT_SYSTEM)
    found = findings_of(build(name, None, chat_rows(name, SYSTEM), tok=tok, is_guarded=True))
    assert list(found) == ["turns-skipped"]


@pytest.mark.parametrize("name", TRAINERS)
def test_a_guarded_trainer_names_a_question_that_the_template_drops(name):
    tok = kit.tokenizer(chat_template=kit.CHATML.replace("m['content']", "m['content'] if m['role'] != 'user' else ''"))
    found = findings_of(build(name, None, chat_rows(name, SYSTEM), tok=tok, is_guarded=True))
    assert found.keys() & {"content-lost", "turns-skipped"}


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_raw_rows_keep_their_numbers_under_the_users_own_shuffle(name):
    rows = chat_rows(name, SYSTEM)
    for row in rows[:8]:
        for chat in row.values():
            chat[-1] = kit.assistant(chat[-1]["content"] + "<|im_end|>")
    shuffled = kit.table(rows).add_column("number", range(len(rows))).shuffle(seed=0)
    found = findings_of(build(name, None, shuffled, is_guarded=True))
    assert list(found) == ["chat-markup-in-text"]
    assert {shuffled[row]["number"] for row in found["chat-markup-in-text"].rows} == set(range(8))


@pytest.mark.skipif(is_at_least("trl", 0, 29), reason="it has no max_prompt_length")
def test_a_prompt_that_dpo_truncates_by_itself_is_not_blamed_on_the_template():
    rows = chat_rows("DPO", SYSTEM)
    for number in range(12):
        rows[number] = chat_rows("DPO")[number]
    assert "content-lost" in audit(build("DPO", None, rows, is_guarded=True, max_prompt_length=32)).passed
    report = audit(build("DPO", None, rows, is_guarded=True, max_prompt_length=4))
    assert "content-lost" in {entry.code for entry in report.skipped}


@pytest.mark.parametrize("is_guarded", [False, True])
def test_pairs_that_a_reward_trainer_drops_are_named_or_listed(is_guarded):
    rows = chat_rows("Reward")
    for row in rows[:8]:
        row["rejected"][-1] = kit.assistant(kit.FILLER * 2)
    report = audit(build("Reward", None, rows, is_guarded=is_guarded, max_length=128))
    if is_guarded or is_at_least("trl", 0, 24):
        assert [(finding.code, "8 of 24" in finding.message) for finding in report.warnings] == [("rows-dropped", True)]
    else:
        assert "rows-dropped" in {entry.code for entry in report.skipped}


@needs_trl(1)
@pytest.mark.parametrize("is_guarded", [False, True])
def test_kto_with_every_answer_truncated_is_told_of_max_length(is_guarded):
    finding = stop_of(lambda guard: build("KTO", guard, kit.kto_rows(), is_guarded=is_guarded, max_length=4))
    assert finding.code in ("rows-dropped", "answers-truncated-away") and "max_length" in finding.fix


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_an_id_past_the_embeddings_in_the_last_row_is_found_before_step_1(name):
    rows = kit.pairs() if name == "DPO" else kit.kto_rows()
    rows[-1]["chosen" if name == "DPO" else "completion"] += "<json>"
    tok = kit.tokenizer()
    tok.add_tokens(["<json>"])
    trainer = build(name, None, rows, tok=tok)
    trainer.model.resize_token_embeddings(len(tok) - 1)
    assert "token-id-out-of-range" in findings_of(trainer)


def test_a_constant_reward_is_named():
    def never(completions, **_):
        return [0.0] * len(completions)

    functions = [never]
    trainer = grpo(guard := TrainGuard(), functions, max_completion_length=1)
    trainer.train()
    assert any("never gave 0" in finding.cause for finding in guard.report.warnings)
    assert list(trainer.reward_funcs) == functions == [never]


def test_the_scores_of_a_reward_model_are_read():
    judge = kit.llama(kit.tokenizer(), hf.LlamaForSequenceClassification, num_labels=1).eval()
    judge.config._name_or_path = kit.tokenizer_folder()
    judge.score.weight.data.zero_()
    grpo(guard := TrainGuard(), [by_length, judge], max_steps=8).train()
    (finding,) = [finding for finding in guard.report.findings if finding.code == "reward-never-varies"]
    assert "trainguard-tokenizer" in finding.message and finding.cause.endswith("gave 0")


def test_a_misspelled_argument_of_a_reward_is_named():
    finding = stop_of(lambda guard: grpo(guard, lambda completions, solutions, **_: by_length(completions)))
    assert finding.fix == "rename the argument to solution"


@needs_trl(0, 16)
def test_fewer_prompts_than_a_generation_batch_are_named():
    assert stop_of(lambda guard: grpo(guard, per_device_train_batch_size=64)).code == "too-few-prompts"
