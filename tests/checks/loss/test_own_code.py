"""The user's own code stands between the batch and the model, so a suspicion has to be confirmed."""

import os
from unittest import mock

import torch
import transformers as hf
import trl

from tests import kit
from tests.checks.generation.test_generation import generate
from tests.checks.labels.test_targets import shifted
from tests.checks.optimizer.test_parameters import mapped
from tests.checks.optimizer.test_schedule import scaled
from tests.checks.preference.test_rollouts import online
from tests.checks.pretrained.test_vocabulary import one_long_row
from tests.checks.scenarios import error, healthy, warning
from tests.kit import chat_rows, facts, loss_changed, tokenizer, trainer

TOK = tokenizer()
Logging = loss_changed(lambda loss, step: loss)
EVERY_ROW = {"per_device_train_batch_size": 8, "max_steps": 3}


def with_id(token):
    rows = chat_rows(TOK)
    rows[13]["input_ids"][1] = token
    return rows


def editing(edit):
    class Editing(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(
                model, {name: edit(name, value) for name, value in inputs.items()}, *args, **kwargs
            )

    return Editing


def tokenized(fix):
    return chat_rows(TOK) if fix.says("tokenize the data again") else with_id(9999)


@error("token-id-out-of-range", "9999", "a batch of step")
def bad_id_passes_through_an_override(guard, fix):
    return trainer(guard, tokenized(fix), cls=Logging, **EVERY_ROW)


@healthy("lookup-out-of-range", noted=["token-id-out-of-range"])
def override_replaces_its_own_placeholder(guard):
    cls = editing(lambda name, value: value.masked_fill(value == 9999, 7))
    return trainer(guard, with_id(9999), cls=cls, **EVERY_ROW)


@error("token-id-out-of-range", "eval_dataset")
def bad_eval_id_passes_through_an_override(guard, fix):
    return trainer(
        guard, chat_rows(TOK, seed=1), cls=Logging, held_out=tokenized(fix), eval_strategy="steps", eval_steps=1
    )


@error("position-overflow", "max_length=64")
def long_row_passes_through_an_override(guard, fix):
    limit = 64 if fix.says("max_length=64") else None
    rows = [{name: values[:limit] for name, values in example.items()} for example in one_long_row(65)]
    return trainer(guard, rows, model=kit.gpt2(TOK, n_positions=64), cls=Logging, **EVERY_ROW)


@healthy("lookup-out-of-range", noted=["position-overflow"])
def override_truncates_long_rows(guard):
    cls = editing(lambda name, value: value[:, :64])
    return trainer(guard, one_long_row(65), model=kit.gpt2(TOK, n_positions=64), cls=cls, **EVERY_ROW)


def with_segments(guard, last):
    tok = tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    rows = [{**TOK(q), "label": index % 2} for index, (q, _, _) in enumerate(facts())]
    for index, example in enumerate(rows):
        example["token_type_ids"] = [0] * (len(example["input_ids"]) - 1) + [last if index == 13 else 1]
    return trainer(guard, rows, model=kit.bert(TOK), collator=hf.DataCollatorWithPadding(tok), **EVERY_ROW)


@error("lookup-out-of-range", "token_type_embeddings", "token_type_ids from 0 to 1")
def a_third_segment_for_a_model_with_two(guard, fix):
    return with_segments(guard, last=1 if fix.says("keep token_type_ids from 0 to 1") else 2)


@healthy("lookup-out-of-range")
def two_segments(guard):
    return with_segments(guard, last=1)


@error("labels-shifted-twice", "do not shift")
def shifted_labels_pass_through_an_override(guard, fix):
    return trainer(guard, chat_rows(TOK) if fix.says("do not shift") else shifted(), cls=Logging)


@healthy(skipped=["labels-shifted-twice"])
def override_undoes_the_shift(guard):
    return trainer(guard, shifted(), cls=editing(lambda name, value: value.roll(1, 1) if name == "labels" else value))


@healthy("labels-shifted-twice", "labels-unrelated", "padding-trained")
def override_that_only_logs(guard):
    return trainer(guard, cls=Logging)


@error("labels-missing", "add a labels column")
def no_labels_under_an_override_that_needs_them(guard, fix):
    rows = [{"input_ids": example["input_ids"]} for example in chat_rows(TOK)]
    collator = fix.value("DataCollatorForLanguageModeling(", hf.DataCollatorWithPadding(TOK), tokenizer=TOK)
    return trainer(guard, rows, cls=Logging, collator=collator)


class WeighsRows(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        weight = inputs.pop("weight")
        return super().compute_loss(model, inputs, *args, **kwargs) * weight.mean()


@error("needed-column-removed", "the training step", '"weight"')
def loss_reads_a_column_that_was_removed(guard, fix):
    unread = {} if fix.says('remove "source"') else {"source": "web"}
    rows = [{**example, "weight": 1.0, **unread} for example in chat_rows(TOK)]
    return trainer(guard, rows, cls=WeighsRows, **fix.settings(remove_unused_columns=True))


@error("needed-column-removed", '"weight"', stack="mid")
def loss_reads_a_column_that_the_collator_drops_too(guard, fix):
    class WeighsChats(WeighsRows, trl.SFTTrainer):
        pass

    rows = [{**example, "weight": 1.0} for example in kit.chats()]
    built = kit.sft(guard, rows, cls=WeighsChats, **fix.settings(remove_unused_columns=True))
    if fix.says("a data_collator that adds the column"):
        stock = built.data_collator
        built.data_collator = lambda rows: {**stock(rows), "weight": torch.tensor([row["weight"] for row in rows])}
    return built


def classify(guard, model, **settings):
    rows = [{**TOK(question), "labels": index % 2} for index, (question, _, _) in enumerate(facts())]
    return trainer(guard, rows, model=model, collator=hf.DataCollatorWithPadding(TOK), **settings)


class TakesNoLabels(hf.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask)


@error("needed-column-removed", '"labels"')
def loss_reads_labels_that_the_model_does_not_name(guard, fix):
    class OwnLoss(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
            return torch.nn.functional.cross_entropy(logits, inputs["labels"])

    return classify(guard, kit.bert(TOK, TakesNoLabels), cls=OwnLoss, **fix.settings(remove_unused_columns=True))


@error("labels-missing", "TakesNoLabels takes no labels")
def own_forward_takes_no_labels(guard, fix):
    return classify(guard, kit.bert(TOK) if fix.says("take labels") else kit.bert(TOK, TakesNoLabels))


@error("labels-missing", "BertModel has no head")
def model_has_no_head(guard, fix):
    has_head = fix.says("AutoModelForSequenceClassification")
    return classify(guard, kit.bert(TOK) if has_head else kit.bert(TOK, hf.BertModel))


@error("labels-missing", "LlamaModel has no head", stack="mid")
def decoder_has_no_head(guard, fix):
    return trainer(guard, model=kit.llama(TOK) if fix.says("AutoModelForCausalLM") else kit.llama(TOK, hf.LlamaModel))


@healthy()
def encoder_learns_from_labeled_rows_without_their_labels(guard):
    class TwoViews(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            first, second = (model(**inputs).pooler_output for _ in range(2))
            return torch.nn.functional.cross_entropy(first @ second.T, torch.arange(len(first)))

    return classify(guard, kit.bert(TOK, hf.BertModel), cls=TwoViews)


class WithTeacher(torch.nn.Module):
    def __init__(self, teacher_learns):
        super().__init__()
        self.student, self.teacher = kit.llama(TOK), kit.llama(TOK, num_hidden_layers=2).half()
        self.teacher_learns = teacher_learns

    def forward(self, input_ids, labels):
        with torch.set_grad_enabled(self.teacher_learns):
            wanted = self.teacher(input_ids).logits.float()
        output = self.student(input_ids, labels=labels)
        return {"loss": output.loss + (output.logits - wanted).square().mean()}


def without_mask(rows):
    batch = hf.DataCollatorForSeq2Seq(TOK)(rows)
    return {name: batch[name] for name in ("input_ids", "labels")}


@healthy("weights-get-no-gradient", noted=["fp16-weights"])
def float16_teacher_under_no_grad(guard):
    return trainer(guard, model=WithTeacher(teacher_learns=False), collator=without_mask, optim="adamw_torch")


def with_a_teacher_that_learns(guard, fix, **settings):
    model = WithTeacher(teacher_learns=True)
    if fix.says("keep the trainable weights in float32"):
        model.float()
    return trainer(guard, model=model, collator=without_mask, **settings)


@error("fp16-weights", "teacher.model", "step 1")
def float16_part_that_gets_gradients(guard, fix):
    return with_a_teacher_that_learns(guard, fix, optim="adamw_torch", bf16=fix.says("bf16=True"))


@error("fp16-weights", "cannot unscale")
def float16_part_under_a_loss_scaler(guard, fix):
    return scaled(with_a_teacher_that_learns(guard, fix))


@healthy("non-finite-loss")
def own_model_meets_a_row_with_no_target(guard):
    rows = chat_rows(TOK, 8)
    model, settings = (
        WithTeacher(teacher_learns=False),
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    )
    return trainer(guard, kit.masked(rows[:1]) + rows[1:], model=model, collator=without_mask, **settings)


class OnCopies(torch.optim.SGD):
    def __init__(self, weights):
        self.weights = list(weights)
        super().__init__([weight.detach().clone() for weight in self.weights], lr=0.1)

    @torch.no_grad()
    def step(self, closure=None):
        copies = self.param_groups[0]["params"]
        for weight, copy in zip(self.weights, copies, strict=True):
            copy.grad = weight.grad
        super().step()
        torch._foreach_copy_(self.weights, copies)


@healthy(skipped=["optimizer-misses-weights"])
def optimizer_that_steps_on_copies(guard):
    model = kit.llama(TOK)
    return trainer(guard, model=model, extra={"optimizers": (OnCopies(model.parameters()), None)})


@healthy("model-split-under-ddp")
def replicas_over_two_gpus_each_with_accelerates_consent(guard):
    with mock.patch.dict(os.environ, ACCELERATE_BYPASS_DEVICE_MAP="true"):
        return mapped(guard, {"model": 0, "lm_head": 1}, processes=2)


def rewarding(guard, supplies):
    class Own(trl.GRPOTrainer):
        def _calculate_rewards(self, inputs, *args, **kwargs):
            extra = [{supplies: float(index % 3)} for index in range(len(inputs))]
            return super()._calculate_rewards(
                [{**example, **more} for example, more in zip(inputs, extra, strict=True)], *args, **kwargs
            )

    def with_bonus(completions, bonus, **_):
        return [len(text) + more for text, more in zip(completions, bonus, strict=True)]

    return online(guard, with_bonus, cls=Own)


@healthy(noted=["reward-argument-unmatched"], stack="mid")
def override_supplies_a_rewards_argument(guard):
    return rewarding(guard, "bonus")


@error("reward-argument-unmatched", "bonus", stack="mid")
def override_supplies_another_argument(guard, fix):
    built = rewarding(guard, "malus")
    if fix.says("add a column named bonus"):
        built.train_dataset = built.train_dataset.add_column("bonus", [float(index) for index in range(40)])
    return built


@healthy("lookup-out-of-range", stack="mid")
def guidance_makes_two_passes_for_each_token(guard):
    return generate(
        kit.gpt2(TOK, n_positions=32), input_ids=torch.arange(10, 14)[None], max_new_tokens=20, guidance_scale=1.5
    )


@healthy(noted=["generation-too-long"])
def generous_limit_that_generation_does_not_reach(guard):
    stop_soon = hf.StoppingCriteriaList([hf.MaxLengthCriteria(8).__call__])
    model = kit.gpt2(TOK, n_positions=16)
    return generate(
        model, input_ids=torch.arange(10, 14)[None], max_new_tokens=99, min_new_tokens=0, stopping_criteria=stop_soon
    )


@warning("beta-zero", stack="mid")
def beta_of_zero_under_a_subclasss_loss(guard, fix):
    return kit.dpo(guard, cls=loss_changed(lambda loss, step: loss, trl.DPOTrainer), **fix.settings(beta=0.0))
