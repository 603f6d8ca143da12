import torch
import torch.nn.functional as F
import transformers as hf

from tests import kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.kit import facts, ids, tokenizer, trainer
from trainguard import audit

TOK = tokenizer()
EACH_STEP = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
PICKS_THE_BEST = {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}


def accuracy(given):
    return {"accuracy": float((given.predictions.argmax(-1) == given.label_ids).mean())}


def labeled(n=24, seed=0, column="labels"):
    return [{**TOK(q), column: index % 2} for index, (q, _, _) in enumerate(facts(n, seed))]


def classifier(guard, metrics=accuracy, *, extra=None, **settings):
    """A classifier that is evaluated after each of its steps."""
    parts = {"rows": labeled(), "held_out": labeled(8, 1), "model": kit.bert(TOK), **EACH_STEP, **settings}
    extra = {"compute_metrics": metrics, **(extra or {})}
    return trainer(guard, collator=hf.DataCollatorWithPadding(TOK), extra=extra, **parts)


def answers(n=24, seed=0, repeat=1):
    return [{**TOK(q), "labels": ids(TOK, a * repeat + "<|im_end|>")} for q, a, _ in facts(n, seed)]


def translator(guard, metrics=lambda given: {"width": given.predictions.shape[1]}, repeat=1, **settings):
    parts = {"held_out": answers(6, 1, repeat), "model": kit.t5(TOK), "cls": hf.Seq2SeqTrainer, "max_steps": 1}
    parts = {**parts, "predict_with_generate": True, **EACH_STEP, **settings}
    return trainer(guard, answers(), extra={"compute_metrics": metrics}, **parts)


def own_loss(returned):
    """A trainer whose compute_loss answers return_outputs=True with `returned(loss, outputs)`."""

    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = F.cross_entropy(outputs.logits, labels)
            return returned(loss, outputs) if return_outputs else loss

    return Own


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = kit.bert(TOK)

    def forward(self, input_ids, attention_mask, **kwargs):
        return self.inner(input_ids, attention_mask, labels=kwargs.get("labels"))


def wrapped(guard, **settings):
    return classifier(guard, model=Wrapper(), remove_unused_columns=False, **settings)


@warning("evaluation-scores-nothing", 'label_names=["labels"]', "before step 1")
def forward_does_not_name_its_labels(guard, fix):
    return wrapped(guard, **fix.settings())


@error("evaluation-scores-nothing", "before step 1")
def best_model_by_a_loss_that_is_never_computed(guard, fix):
    return wrapped(guard, **PICKS_THE_BEST, **fix.settings())


@error("evaluation-scores-nothing", "after step 1")
def no_loss_on_a_stream_that_picks_the_best_model(guard, fix):
    return wrapped(guard, held_out=kit.stream(labeled(8, 1)), **PICKS_THE_BEST, **fix.settings())


@warning("evaluation-scores-nothing", "hold no labels")
def eval_set_without_labels(guard, fix):
    rows = kit.table(labeled(8, 1))
    return classifier(
        guard, held_out=rows if fix.says("give the eval set its label") else rows.remove_columns("labels")
    )


@warning("evaluation-scores-nothing", "prediction_loss_only=False")
def metrics_with_the_loss_only(guard, fix):
    return classifier(guard, **fix.settings(prediction_loss_only=True))


@healthy("evaluation-scores-nothing")
def wrapper_with_label_names(guard):
    return wrapped(guard, label_names=["labels"], **PICKS_THE_BEST)


@healthy(noted=["evaluation-scores-nothing"])
def subclass_scores_unlabeled_rows_itself(guard):
    class Scores(hf.Trainer):
        def evaluate(self, eval_dataset=None, ignore_keys=None):
            output = self.evaluation_loop(self.get_eval_dataloader(), "Evaluation")
            metrics = {"eval_margin": float(abs(output.predictions).mean())}
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    rows = [TOK(q) for q, _, _ in facts(8, 1)]
    return classifier(guard, None, cls=Scores, held_out=rows, metric_for_best_model="margin", **PICKS_THE_BEST)


@warning("eval-rows-left-out", "dataloader_drop_last=False", "predict()")
def predictions_without_the_last_batch(guard, fix):
    classifier(guard, **fix.settings(dataloader_drop_last=True)).predict(kit.table(labeled(9, 1)))


@error("eval-rows-left-out", "all 3 rows", "before step 1")
def eval_set_smaller_than_a_dropped_batch(guard, fix):
    return classifier(guard, held_out=labeled(3, 1), **PICKS_THE_BEST, **fix.settings(dataloader_drop_last=True))


@info("eval-rows-left-out", "1 of 9 rows")
def one_eval_row_dropped(guard, fix):
    return classifier(guard, held_out=labeled(9, 1), **fix.settings(dataloader_drop_last=True))


@healthy("eval-rows-left-out", "predictions-do-not-match-rows")
def last_eval_batch_of_one_row(guard):
    return classifier(guard, held_out=labeled(9, 1))


def as_printed(fix):
    return lambda loss, outputs: fix.run("(loss, ", loss=loss, outputs=outputs, logits=outputs.logits)


def returning(guard, fix, returned, **settings):
    return classifier(guard, cls=own_loss(as_printed(fix) if fix else returned), **settings)


@error("compute-loss-gives-no-outputs", "if return_outputs else loss")
def compute_loss_ignores_return_outputs(guard, fix):
    return returning(guard, fix, lambda loss, outputs: loss)


@error("compute-loss-gives-no-outputs", "no such argument", "before step 1")
def compute_loss_lacks_return_outputs(guard, fix):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return model(**inputs).loss

    class Mended(hf.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None, return_outputs=False):
            outputs = model(**inputs)
            return as_printed(fix)(outputs.loss, outputs) if return_outputs else outputs.loss

    return classifier(guard, cls=Mended if fix.says("add return_outputs=False to its arguments") else Own)


@healthy("compute-loss-gives-no-outputs", "predictions-do-not-match-rows")
def compute_loss_returns_its_outputs(guard):
    return classifier(guard, cls=own_loss(lambda loss, outputs: (loss, {"logits": outputs.logits})))


@error("predictions-do-not-match-rows", "4 rows gave 3 predictions")
def outputs_are_bare_logits(guard, fix):
    return returning(guard, fix, lambda loss, outputs: (loss, outputs.logits))


@error("predictions-do-not-match-rows", "2 rows gave 1 prediction")
def bare_logits_of_two_rows_and_two_classes(guard, fix):
    return returning(guard, fix, lambda loss, outputs: (loss, outputs.logits), per_device_eval_batch_size=2)


@error("predictions-do-not-match-rows", "no predictions")
def outputs_are_a_tuple_without_the_loss(guard, fix):
    return returning(guard, fix, lambda loss, outputs: (loss, (outputs.logits,)))


def argmax_of_the_logits(fix):
    dim = -1 if fix.says("reduce with argmax(dim=-1)") else 0
    return {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(dim)}


@error("predictions-do-not-match-rows", "preprocess_logits_for_metrics")
def argmax_over_the_rows(guard, fix):
    extra = argmax_of_the_logits(fix)
    return classifier(guard, lambda given: {"accuracy": (given.predictions == given.label_ids).mean()}, extra=extra)


@healthy()
def bare_logits_that_nothing_reads(guard):
    return classifier(guard, None, cls=own_loss(lambda loss, outputs: (loss, outputs.logits)))


@healthy("predictions-do-not-match-rows")
def bare_logits_with_a_prediction_step_to_match(guard):
    @torch.no_grad()
    def prediction_step(model, inputs, *args, **kwargs):
        labels = inputs["labels"]
        return *built.compute_loss(model, inputs, return_outputs=True), labels

    built = classifier(guard, cls=own_loss(lambda loss, outputs: (loss, outputs.logits)))
    built.prediction_step = prediction_step
    return built


@healthy()
def each_batch_reduced_to_a_count(guard):
    extra = {"preprocess_logits_for_metrics": lambda logits, labels: (logits.argmax(-1) == labels).sum()[None]}
    return classifier(guard, lambda given: {"right": given.predictions.sum()}, extra=extra)


@warning("generation-cuts-targets", "default of 20", "generation_max_length=", "before step 1")
def default_generation_length(guard, fix):
    return translator(guard, repeat=5, **fix.settings())


@warning("generation-cuts-targets", "generation_config.max_new_tokens=")
def max_new_tokens_wins_over_the_argument(guard, fix):
    model, setting = kit.t5(TOK), "model.generation_config.max_new_tokens"
    model.generation_config.max_new_tokens = fix.settings(**{setting: 4})[setting]
    return translator(guard, repeat=2, model=model, generation_max_length=64)


@warning("generation-cuts-targets", "max_new_tokens=", "evaluate()")
def evaluate_with_too_few_new_tokens(guard, fix):
    translator(guard, repeat=2).evaluate(**fix.settings(max_new_tokens=4))


@healthy("generation-cuts-targets")
def room_for_every_target(guard):
    longest = max(len(row["labels"]) for row in answers(6, 1, 3))
    return translator(guard, repeat=3, generation_max_length=longest)


@healthy("generation-cuts-targets")
def subclass_passes_its_own_length(guard):
    class Longer(hf.Seq2SeqTrainer):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, max_new_tokens=40, **kwargs)

    return translator(guard, repeat=3, cls=Longer)


@healthy(noted=["generation-cuts-targets"])
def limit_cuts_one_long_target(guard):
    return translator(guard, held_out=[*answers(5, 1), *answers(1, 2, repeat=6)], generation_max_length=16)


def large_logits(**extra):
    """Terabytes of them, so that no machine has room. It is only audited."""
    long_row = kit.row(ids(TOK, kit.FILLER * 12)[:1000], ids(TOK, "Yes.<|im_end|>"))
    model = kit.llama(TOK, vocab_size=2**18, hidden_size=4)
    held_out, extra = [long_row, *kit.chat_rows(TOK, 8, 1) * 1000], {"compute_metrics": accuracy, **extra}
    built = trainer(None, model=model, held_out=held_out, extra=extra, **EACH_STEP)
    return audit(built, ignore=["tokenizer-mismatch"])


@warning("eval-logits-exceed-memory", "preprocess_logits_for_metrics")
def every_logit_of_a_large_eval_set(guard, fix):
    if not fix:
        return large_logits()
    to_ids = fix.run("lambda logits, labels: (logits[0] if isinstance(logits, tuple) else logits).argmax(")
    extra = {"preprocess_logits_for_metrics": to_ids}
    # T5 returns its encoder's states beside the logits.
    for model, rows in ((kit.llama(TOK), kit.chat_rows(TOK, 2)), (kit.t5(TOK), answers(2))):
        given = trainer(None, model=model, extra=extra).predict(kit.table(rows))
        assert given.predictions.shape == given.label_ids.shape
    return large_logits(**extra)


@healthy()
def large_eval_set_reduced_to_ids(guard):
    return large_logits(preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))


@healthy("eval-logits-exceed-memory")
def every_logit_of_a_small_eval_set(guard):
    return trainer(guard, held_out=kit.chat_rows(TOK, 4, 1), extra={"compute_metrics": accuracy}, **EACH_STEP)


@warning("predictions-do-not-match-rows", "preprocess_logits_for_metrics")
def argmax_over_the_rows_with_a_metric_that_does_not_crash(guard, fix):
    return classifier(guard, lambda given: {"ones": float(given.predictions.mean())}, extra=argmax_of_the_logits(fix))
