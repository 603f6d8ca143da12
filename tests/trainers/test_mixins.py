"""The mixins and the guarded trainers."""

import inspect
import pickle

import pytest
import tokenizers
import torch
import transformers as hf
import trl
from jinja2 import TemplateError

from tests import kit
from trainguard import GuardedKTOTrainer, GuardedSFTTrainer, GuardedTrainer, GuardMixin, TrainGuard, TrainGuardError

TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK)


def two_turns():
    return [
        {"messages": [kit.user(q), kit.assistant(a), kit.user("Sure?"), kit.assistant(b)]} for q, a, b in kit.facts()
    ]


def trained_text(trainer):
    return "".join(
        TOK.decode(labels[labels != -100]) for batch in trainer.get_train_dataloader() for labels in batch["labels"]
    )


def test_the_given_guard_is_used_and_the_given_list_is_not_changed():
    guard, callbacks = TrainGuard(), []
    assert kit.trainer(guard, cls=GuardedTrainer).guard is guard
    added = GuardedTrainer(kit.llama(TOK), kit.arguments(), callbacks=callbacks)
    assert callbacks == [] and sum(isinstance(one, TrainGuard) for one in added.callback_handler.callbacks) == 1


def test_positional_arguments_and_a_subclass_of_another_parent():
    class Mine(GuardMixin, hf.Seq2SeqTrainer):
        pass

    guard, names = TrainGuard(), list(inspect.signature(hf.Seq2SeqTrainer).parameters)
    given = {
        "model": kit.llama(TOK),
        "args": kit.arguments(hf.Seq2SeqTrainingArguments),
        "data_collator": PAD,
        "train_dataset": kit.chat_rows(TOK),
        "callbacks": [guard],
    }
    trainer = Mine(*map(given.get, names[: names.index("callbacks") + 1]))
    assert trainer.train().global_step == 2 and trainer.guard is guard


def test_compute_loss_outside_a_run():
    trainer, batch = kit.trainer(None, cls=GuardedTrainer), PAD(kit.chat_rows(TOK, 2))
    trainer.model.eval()  # as from_pretrained leaves it
    teacher = kit.llama(TOK).requires_grad_(False)
    assert not trainer.compute_loss(teacher, dict(batch)).requires_grad
    assert torch.equal(trainer.compute_loss(trainer.model, dict(batch)), trainer.model(**batch).loss)
    with pytest.raises(TrainGuardError, match="no token to learn from"):
        trainer.compute_loss(trainer.model, PAD(kit.masked(kit.chat_rows(TOK, 2))))
    trainer.model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(TrainGuardError, match="non-finite-loss"):
        trainer.compute_loss(trainer.model, dict(batch))
    trainer.model.requires_grad_(False).lm_head.weight.data[0] = 0
    with pytest.raises(TrainGuardError, match="loss-detached"):
        trainer.compute_loss(trainer.model, dict(batch))


@kit.needs("mid")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": True, "max_length": 128},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 4096},
        {"padding_free": True, "max_length": None},
    ],
    ids=str,
)
@pytest.mark.parametrize("option", [{"responses_only": True}, {"response_marker": kit.MARKER}], ids=str)
def test_responses_only_trains_each_answer_and_nothing_else(settings, option):
    trainer = kit.sft(None, two_turns(), cls=GuardedSFTTrainer, extra=option, **settings)
    answers = [answer for _, *both in kit.facts() for answer in both]
    assert sorted(trained_text(trainer).split("<|im_end|>\n")) == sorted(["", *answers])
    trainer.train()
    assert not kit.codes(trainer.guard.report.findings)


@kit.needs("mid")
def test_responses_only_on_a_stream_an_eval_set_and_formatted_text():
    streamed = kit.sft(
        None,
        kit.stream(kit.chats(2)),
        cls=GuardedSFTTrainer,
        held_out=kit.chats(2, seed=1),
        extra={"responses_only": True},
    )
    assert trained_text(streamed) == "".join(a + "<|im_end|>\n" for _, a, _ in kit.facts(2))
    assert (next(iter(streamed.get_eval_dataloader()))["labels"][:, :8] == -100).all()
    extra = {"response_marker": "A:", "formatting_func": lambda one: f"Q: {one['q']} A: {one['a']}"}
    assert (
        trained_text(kit.sft(None, [{"q": "Why?", "a": "So."}], cls=GuardedSFTTrainer, extra=extra)) == " So.<|im_end|>"
    )


@kit.needs("mid")
def test_a_packed_block_inside_a_long_prompt_does_not_stop_the_run():
    rows = [{"messages": [kit.user(kit.FILLER + q), kit.assistant(a + kit.FILLER * 9)]} for q, a, _ in kit.facts(1)]
    settings = {"packing": True, "packing_strategy": "wrapped", "max_length": 64, "per_device_train_batch_size": 1}
    trainer = kit.sft(
        None, rows, cls=GuardedSFTTrainer, extra={"responses_only": True}, max_steps=-1, num_train_epochs=1, **settings
    )
    assert any((batch["labels"] == -100).all() for batch in trainer.get_train_dataloader())
    assert trainer.train().global_step == len(trainer.train_dataset)


@kit.needs("mid")
def test_responses_only_masks_before_truncation_and_names_the_limit():
    with pytest.raises(TrainGuardError, match=r"answers-truncated-away(.|\n)*set max_length=\d+"):
        kit.sft(None, cls=GuardedSFTTrainer, extra={"responses_only": True}, max_length=8).train()


@pytest.mark.skipif(kit.STACK != "old", reason="TRL 0.8 takes its settings as arguments")
def test_responses_only_on_old_trl():
    data = kit.table([{"text": kit.render(TOK, one["messages"])} for one in kit.chats(1)])
    settings = {"train_dataset": data, "tokenizer": TOK, "dataset_text_field": "text", "max_seq_length": 64}
    trainer = GuardedSFTTrainer(kit.llama(TOK), kit.arguments(), responses_only=True, **settings)
    assert trained_text(trainer) == kit.facts(1)[0][1] + "<|im_end|>\n" and trainer.train().global_step == 2


def test_kto_labels_are_judged_before_any_row_is_tokenized(monkeypatch):
    monkeypatch.setattr(
        trl.KTOTrainer, "__init__", lambda self, model, ref_model, args, train_dataset, **_: pytest.fail("TRL ran")
    )
    with pytest.raises(TrainGuardError, match="kto-one-class"):
        kit.kto(None, kit.kto_rows(lambda index: True), GuardedKTOTrainer)


@pytest.mark.parametrize("label", [True, False])
def test_ignore_allows_one_kto_class(label):
    trainer = kit.kto(TrainGuard(ignore=["kto-one-class"]), kit.kto_rows(lambda index: label), GuardedKTOTrainer)
    assert trainer.train().global_step == 2 and trainer.guard.report.ok
    assert list(trainer.train_dataset["label"]) == [label] * 24


def test_one_kto_class_may_be_one_row():
    trainer = kit.kto(TrainGuard(ignore=["kto-one-class"]), kit.kto_rows(n=1), GuardedKTOTrainer)
    assert list(trainer.train_dataset["label"]) == [True]


@kit.needs("new")
def test_kto_classes_are_counted_again_after_rows_are_dropped():
    rows = [{**one, "prompt": kit.FILLER * one["label"] + one["prompt"]} for one in kit.kto_rows()]
    with pytest.raises(TrainGuardError, match="the data had 12, and max_length=48 dropped them all"):
        kit.kto(None, rows, GuardedKTOTrainer, max_length=48)


def test_balance_weights_sets_the_weight_on_a_copy_and_says_so(capsys):
    args = kit.arguments(trl.KTOConfig, max_length=64, remove_unused_columns=False)
    data = kit.table(kit.kto_rows(lambda index: index % 6 == 0))
    trainer = GuardedKTOTrainer(
        kit.llama(TOK), kit.llama(TOK), args=args, train_dataset=data, balance_weights=True, **{kit.TOKENIZER: TOK}
    )
    assert (trainer.desirable_weight, trainer.args.desirable_weight, args.desirable_weight) == (5.83, 5.83, 1.0)
    assert capsys.readouterr().err.count("set desirable_weight=5.83") == 1
    trainer.train()
    assert not trainer.guard.report.findings


@pytest.mark.skipif(kit.STACK == "new", reason="the newest TRL casts labels to bool")
@pytest.mark.parametrize("cls", [trl.KTOTrainer, GuardedKTOTrainer])
def test_integer_labels_are_an_error_where_trl_skips_them(cls):
    with pytest.raises(TrainGuardError, match="needs booleans"):
        kit.kto(TrainGuard(), kit.kto_rows(lambda index: index % 2), cls).train()


def refusing(text, why):
    return f"{{% if messages[0]['content'] == '{text}' %}}{{{{ raise_exception('{why}') }}}}{{% endif %}}"


def chats_opening_with(openings):
    rows = kit.chats()
    for number, text in openings.items():
        rows[number]["messages"][0] = kit.user(text)
    return rows


@kit.needs("mid")
def test_only_the_rows_that_raise_the_constructors_own_error_are_blamed():
    tok = kit.tokenizer(chat_template=refusing("a", "no a") + refusing("b", "no b") + kit.CHATML)
    with pytest.raises(TrainGuardError, match="no a") as caught:
        kit.sft(None, chats_opening_with({3: "a", 7: "b", 9: "a"}), tok=tok, cls=GuardedSFTTrainer)
    assert list(caught.value.findings[0].rows) == [3, 9]
    assert isinstance(caught.value.__cause__, TemplateError)


@kit.needs("mid")
def test_a_script_can_still_catch_the_templates_refusal(capsys):
    tok = kit.tokenizer(chat_template=refusing("a", "no a") + kit.CHATML)
    with pytest.raises(TemplateError, match="no a") as caught:
        kit.sft(None, chats_opening_with({3: "a"}), tok=tok, cls=GuardedSFTTrainer)
    assert "no a" in caught.value.message
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert "rows-rejected" not in capsys.readouterr().err


@kit.needs("mid")
def test_a_crash_of_another_cause_is_not_blamed_on_a_row_that_the_template_refuses():
    tok = kit.tokenizer(chat_template=refusing("a", "no a") + kit.CHATML)
    rows = chats_opening_with({9: "a"})
    # It renders the first row, and then fails to tokenize it.
    tok.backend_tokenizer.model = tokenizers.models.WordLevel({}, unk_token="absent")
    with pytest.raises(Exception, match="WordLevel") as caught:
        kit.sft(None, rows, tok=tok, model=kit.llama(kit.tokenizer()), cls=GuardedSFTTrainer)
    assert not isinstance(caught.value, TrainGuardError)


@kit.needs("mid")
def test_a_column_that_the_trainer_does_not_read_is_not_rendered():
    tok = kit.tokenizer(chat_template=refusing("a", "no a") + kit.CHATML)
    rows = [{**row, "chosen": [kit.user("b")], "rejected": [kit.user("c")]} for row in chats_opening_with({3: "a"})]
    rows[8].update(chosen=[kit.user("a")], rejected=[kit.user("a")])
    with pytest.raises(TrainGuardError) as caught:
        kit.sft(None, rows, tok=tok, cls=GuardedSFTTrainer)
    assert list(caught.value.findings[0].rows) == [3]


@kit.needs("mid")
def test_pairs_are_not_blamed_for_a_crash_in_the_code_that_adds_their_prompt():
    class AddsPrompts(trl.DPOTrainer):
        def __init__(self, *args, train_dataset, **kwargs):
            prompted = train_dataset.map(lambda row: {"prompt": [kit.user(f"{int(row['count'])} ferries?")]})
            super().__init__(*args, train_dataset=prompted, **kwargs)

    class Guarded(GuardMixin, AddsPrompts):
        pass

    rows = [{"count": "two", "chosen": [kit.assistant("Yes.")], "rejected": [kit.assistant("No.")]}]
    with pytest.raises(ValueError, match="invalid literal"):
        kit.dpo(None, rows, cls=Guarded)


@kit.needs("mid")
def test_the_templates_own_error_passes_where_the_guard_may_not_stop(capsys):
    tok = kit.tokenizer(chat_template=refusing("a", "no a") + kit.CHATML)
    with pytest.raises(TemplateError):
        kit.sft(TrainGuard(fail_on="never"), chats_opening_with({9: "a"}), tok=tok, cls=GuardedSFTTrainer)
    assert "row 9" in capsys.readouterr().err
