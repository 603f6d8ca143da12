import os
from dataclasses import replace

import numpy as np
import transformers as hf

from tests.checks.evaluation.test_evaluation import accuracy, classifier, labeled
from tests.checks.scenarios import error, healthy, warning

SAVES = {"save_strategy": "steps", "save_steps": 50}
# Its first two batches hold one class.
SORTED = sorted(labeled(20, 1), key=lambda row: row["labels"])


def rehearsing(guard, *args, **settings):
    guard.options = replace(guard.options, rehearse=True)
    return classifier(guard, *args, **{"eval_steps": 2, **settings})


def area_under_curve(given):
    if len(np.unique(given.label_ids)) < 2:
        raise ValueError("only one class is present")
    scores = given.predictions[:, 1]
    return {"auc": (scores[given.label_ids == 1, None] > scores[given.label_ids == 0]).mean()}


@error("evaluation-crashes", "AttributeError", "given.labels")
def metric_reads_a_field_that_is_not_there(guard, fix):
    if fix.says("fix that line"):
        return rehearsing(guard, lambda given: {"rows": len(given.label_ids)})
    return rehearsing(guard, lambda given: {"rows": len(given.labels)})


@warning("evaluation-crashes", "perfect predictions")
def metric_divides_by_what_an_untrained_model_lacks(guard, fix):
    def confident_precision(given):
        confident = max(int((given.predictions[:, 1] > 3).sum()), 1 if fix.says("fix that line") else 0)
        return {"precision": 1 / confident if not built.state.global_step else 0.0}

    built = rehearsing(guard, confident_precision)
    return built


@error("best-metric-missing", "rehearsal")
def misspelled_best_metric_is_found_in_the_rehearsal(guard, fix):
    settings = fix.settings(metric_for_best_model="acc")
    return rehearsing(guard, save_strategy="steps", load_best_model_at_end=True, **settings)


@error("metric-cannot-be-stored", "rehearsal")
def array_metric_is_found_in_the_rehearsal(guard, fix):
    def first_scores(given):
        scores = given.predictions[0]
        return {"scores": fix.value("value.tolist()", scores, value=scores)}

    return rehearsing(guard, first_scores, **SAVES)


@healthy("evaluation-crashes", "saving-crashes")
def one_class_in_the_first_batches(guard):
    return rehearsing(guard, area_under_curve, held_out=SORTED, **SAVES)


@healthy("evaluation-crashes", "best-metric-missing")
def best_metric_of_a_class_that_comes_late(guard):
    def counts(given):
        return {**accuracy(given), **{f"rows_of_{label}": 1.0 for label in given.label_ids}}

    return rehearsing(guard, counts, held_out=SORTED, metric_for_best_model="rows_of_1", **SAVES)


class LosesItsHead(hf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.head.save_pretrained(output_dir)


class SavesTheModel(hf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir)


def saving_its_head(fix):
    return SavesTheModel if fix.says("remove that cause") else LosesItsHead


@error("saving-crashes", "AttributeError", "self.model.head")
def own_save_reads_a_part_that_is_not_there(guard, fix):
    return rehearsing(guard, cls=saving_its_head(fix), **SAVES)


@warning("saving-crashes", "saves no checkpoint")
def broken_save_in_a_run_without_checkpoints(guard, fix):
    return rehearsing(guard, cls=saving_its_head(fix))


@warning("saving-crashes", "cannot be read back")
def own_save_writes_a_cut_file(guard, fix):
    class Cuts(hf.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if not fix.says("fix the code that writes that file"):
                os.truncate(f"{output_dir}/model.safetensors", 100)

    return rehearsing(guard, cls=Cuts, **SAVES)
