import math

import numpy as np
import transformers as hf

from tests import kit
from tests.checks.evaluation.test_evaluation import (
    EACH_STEP,
    PICKS_THE_BEST,
    TOK,
    accuracy,
    answers,
    classifier,
    labeled,
    translator,
)
from tests.checks.scenarios import error, healthy, info, warning

SAVES = {"save_strategy": "steps", "save_steps": 2}
UNEVEN = [*answers(4, 1), *answers(2, 2, repeat=2)]
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau"}


def decodes(prepare):
    return lambda given: {"length": len("".join(TOK.batch_decode(prepare(given))))}


def also(**others):
    return lambda given: {**accuracy(given), **others}


def without_padding(fix, name, ids):
    return fix.value(f"np.where({name}", ids, np=np, tokenizer=TOK, **{name: ids})


@error("metric-decodes-non-tokens", "np.where(label_ids != -100")
def labels_decoded_with_their_padding(guard, fix):
    return translator(guard, decodes(lambda given: without_padding(fix, "label_ids", given.label_ids)), held_out=UNEVEN)


@error("metric-decodes-non-tokens", "predict_with_generate=True")
def logits_decoded_as_ids(guard, fix):
    def predictions(given):
        first = given.predictions[0] if isinstance(given.predictions, tuple) else given.predictions
        return without_padding(fix, "predictions", first)

    return translator(guard, decodes(predictions), **fix.settings(predict_with_generate=False))


@error("metric-decodes-non-tokens", "-100")
def padding_looked_up_as_a_name(guard, fix):
    names = dict(enumerate(range(len(TOK))))

    def count_names(given):
        return {"n": len([names[one] for one in without_padding(fix, "label_ids", given.label_ids).flat])}

    return translator(guard, count_names, held_out=UNEVEN)


@healthy("metric-decodes-non-tokens", "predictions-are-a-tuple", "metrics-not-a-dict")
def padding_replaced_before_decoding(guard):
    return translator(guard, decodes(lambda given: np.where(given.label_ids < 0, 0, given.label_ids)), held_out=UNEVEN)


@error("predictions-are-a-tuple", "outputs[0]")
def hidden_states_among_the_predictions(guard, fix):
    extra = {"preprocess_logits_for_metrics": fix.value("lambda outputs, labels: outputs[", None)}
    return classifier(guard, model=kit.bert(TOK, output_hidden_states=True), extra=extra)


@healthy("predictions-are-a-tuple")
def first_of_the_predictions_taken(guard):
    model = kit.bert(TOK, output_hidden_states=True)
    return classifier(guard, lambda given: {"top": given.predictions[0].max()}, model=model)


def as_a_dict(fix):
    return lambda given: fix.run('{"accuracy"', accuracy=accuracy(given)["accuracy"])


@error("metrics-not-a-dict", "type float")
def metric_returned_bare(guard, fix):
    return classifier(guard, as_a_dict(fix) if fix else lambda given: accuracy(given)["accuracy"])


@error("metrics-not-a-dict", "returns None")
def metrics_not_returned(guard, fix):
    return classifier(guard, as_a_dict(fix) if fix else lambda given: None)


def with_an_array(fix):
    return also(confusion=fix.value("value.tolist()", np.eye(2), value=np.eye(2)))


@error("metric-cannot-be-stored", "eval_confusion", "ndarray", "after step 1")
def array_among_the_metrics(guard, fix):
    return classifier(guard, with_an_array(fix), **SAVES)


@info("metric-cannot-be-stored")
def array_in_a_run_that_never_saves(guard, fix):
    return classifier(guard, with_an_array(fix))


@healthy("metric-cannot-be-stored", "metric-not-finite")
def numpy_numbers_lists_and_text(guard):
    return classifier(guard, also(half=np.float32(0.5), each=[1, 2], report={"a": np.int64(1)}, note="ok"), **SAVES)


@healthy(noted=["metric-cannot-be-stored"])
def subclass_converts_arrays_as_it_logs(guard):
    class Converts(hf.Trainer):
        def log(self, logs, *args):
            super().log({name: np.asarray(value).tolist() for name, value in logs.items()}, *args)

    return classifier(guard, also(confusion=np.eye(2)), cls=Converts, **SAVES)


@warning("metric-not-finite", "cannot pick the best model")
def best_model_by_a_nan(guard, fix):
    f1 = 0.0 if fix.says("handle the empty or constant case") else math.nan
    return classifier(guard, also(f1=f1), metric_for_best_model="f1", **SAVES)


@warning("metric-not-finite", "eval loss")
def eval_targets_hold_nan_in_a_stream(guard, fix):
    scores = [{**row, "labels": float(index)} for index, row in enumerate(labeled())]
    held_out = kit.stream([{**row, "labels": math.nan if row["labels"] else 1.0} for row in labeled(4, 1)])
    if fix.says("filter out the eval rows that have no label or hold NaN"):
        held_out = held_out.filter(lambda row: not math.isnan(row["labels"]))
    return classifier(guard, None, rows=scores, held_out=held_out, model=kit.bert(TOK, num_labels=1))


@warning("response-marker-not-found")
def nan_loss_of_a_masked_eval_set_is_no_second_finding(guard, fix):
    rows = kit.masked(kit.chat_rows(TOK, 4, 1))
    held_out = fix.dataset("trainguard.mask_responses(", rows, changes=["labels"], tokenizer=TOK)
    return kit.trainer(guard, held_out=held_out, **EACH_STEP)


@healthy(noted=["metric-not-finite"])
def score_of_an_absent_class(guard):
    return classifier(guard, also(iou_of_rare=math.nan), metric_for_best_model="accuracy", **SAVES)


def chosen_by(guard, fix, name, **settings):
    """There is no compute_metrics until the fix asks for one."""
    metrics = also(**{name: 0.5}) if fix.says(f'return "{name}" from the trainer\'s compute_metrics') else None
    return classifier(guard, metrics, metric_for_best_model=name, **settings)


@error("best-metric-missing", "no compute_metrics", "before step 1")
def best_model_by_a_metric_that_nothing_computes(guard, fix):
    return chosen_by(guard, fix, "f1", **PICKS_THE_BEST)


@error("best-metric-missing", "before step 1", stack="new")
def missing_at_the_only_evaluation_after_the_last_step(guard, fix):
    return chosen_by(guard, fix, "f1", eval_steps=500)


@error("best-metric-missing", 'metric_for_best_model="eval_accuracy"', "after step 1")
def best_metric_misspelled(guard, fix):
    return classifier(guard, **PICKS_THE_BEST, **fix.settings(metric_for_best_model="acc"))


@error("best-metric-missing", '"eval_wer" and greater_is_better=False')
def misspelled_metric_of_which_less_is_better(guard, fix):
    return classifier(guard, also(wer=0.5), **PICKS_THE_BEST, **fix.settings(metric_for_best_model="WER"))


@error("best-metric-missing", '"eval_near_loss"', "before step 1")
def loss_of_several_eval_sets(guard, fix):
    held_out = {"near": kit.table(labeled(4, 1)), "far": kit.table(labeled(4, 2))}
    return classifier(guard, held_out=held_out, **PICKS_THE_BEST, **fix.settings())


@error("best-metric-missing", "is a dict")
def best_metric_is_a_nested_result(guard, fix):
    result = {"f1": 0.5}
    f1 = result["f1"] if fix.says('take "f1" out of it') else result
    return classifier(guard, also(f1=f1), metric_for_best_model="f1", **PICKS_THE_BEST)


@error("best-metric-missing", "before step 1")
def plateau_on_a_metric_that_nothing_computes(guard, fix):
    return chosen_by(guard, fix, "fit", **PLATEAU)


@healthy("best-metric-missing", "best-metric-backwards")
def best_model_by_one_of_several_eval_sets(guard):
    held_out = {"near": kit.table(labeled(4, 1)), "far": kit.table(labeled(4, 2))}
    return classifier(guard, held_out=held_out, metric_for_best_model="far_accuracy", **PICKS_THE_BEST)


@healthy("best-metric-missing")
def callback_adds_the_best_metric_and_scores_other_rows(guard):
    class Adds(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            built.evaluate(built.train_dataset, metric_key_prefix="train")
            control.should_evaluate = True

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            if "eval_loss" in metrics:
                metrics["eval_fit"] = -metrics["eval_loss"]

    built = classifier(guard, None, metric_for_best_model="fit", **PICKS_THE_BEST)
    built.add_callback(Adds())
    return built


@healthy("best-metric-missing", stack="mid")
def best_model_by_a_figure_that_trl_logs(guard):
    settings = {"metric_for_best_model": "mean_token_accuracy", **EACH_STEP, **PICKS_THE_BEST}
    return kit.sft(guard, held_out=kit.chats(4, 1), **settings)


@warning("best-metric-backwards", "greater_is_better=False", "before step 1")
def largest_word_error_rate_is_best(guard, fix):
    return classifier(guard, also(wer=0.5), metric_for_best_model="wer", **PICKS_THE_BEST, **fix.settings())


@warning("best-metric-backwards", "greater_is_better=True", "early stopping")
def early_stopping_on_falling_accuracy(guard, fix):
    settings = fix.settings(metric_for_best_model="accuracy", greater_is_better=False)
    built = classifier(guard, **PICKS_THE_BEST, **settings)
    built.add_callback(hf.EarlyStoppingCallback(3))
    return built


@warning("best-metric-backwards", "{'patience': 3, 'mode': 'max'}")
def plateau_waits_for_accuracy_to_fall(guard, fix):
    settings = fix.settings(metric_for_best_model="accuracy", lr_scheduler_kwargs={"patience": 3})
    return classifier(guard, **PLATEAU, **settings)


@warning("best-metric-backwards", "opposite directions")
def plateau_and_best_model_disagree(guard, fix):
    settings = {"lr_scheduler_kwargs": fix.value("{'mode'", {}), **PLATEAU, **PICKS_THE_BEST}
    return classifier(guard, also(fit=0.5), metric_for_best_model="fit", **settings)


def regressor(guard, name, of_error, **settings):
    """It learns fast, and its metric is a function of the absolute error."""

    def scored(rows):
        return [{**row, "labels": 3 + row["labels"] / 10} for row in rows]

    def metrics(given):
        return {name: of_error(abs(given.predictions.ravel() - given.label_ids).mean())}

    parts = {"rows": scored(labeled()), "held_out": scored(labeled(4, 1)), "model": kit.bert(TOK, num_labels=1)}
    settings = {"max_steps": 4, "learning_rate": 0.02, "save_strategy": "epoch", **settings}
    return classifier(guard, metrics, metric_for_best_model=name, **parts, **settings)


@warning("best-metric-backwards", "as the eval loss went", "greater_is_better=False")
def metric_of_unknown_name_falls_with_the_loss(guard, fix):
    return regressor(guard, "distance", float, **fix.settings())


@healthy("best-metric-backwards")
def negated_error_is_maximized(guard):
    return regressor(guard, "neg_mae", lambda error: -error)


@healthy("best-metric-backwards")
def plateau_alone_follows_an_error(guard):
    return regressor(guard, "mae", float, save_strategy="no", **PLATEAU)
