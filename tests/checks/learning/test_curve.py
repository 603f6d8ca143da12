"""Runs that lose what they knew, and bumpy ones that do not."""

import random
import re

import torch
import transformers as hf
from safetensors.torch import load_file

from tests import kit
from tests.checks.loss.test_first_predictions import classify, pretrained_language_model, reviews
from tests.checks.loss.test_teaching import language, next_token
from tests.checks.optimizer.test_updates import optimized, scheduled
from tests.checks.scenarios import healthy, info, warning
from tests.kit import loss_changed, tokenizer
from trainguard import audit_run

TOK = tokenizer()


@warning("loss-climbs", "learning_rate=0.001")
def rate_far_too_high(guard, fix):
    return kit.trainer(guard, model=pretrained_language_model(), max_steps=14, **fix.settings(learning_rate=2.0))


@warning("loss-climbs", "guessing costs")
def rate_far_too_high_under_an_own_loss(guard, fix):
    return language(guard, next_token, max_steps=8, **fix.settings(learning_rate=2.0))


@warning("loss-climbs", "lr=0.001")
def rate_far_too_high_in_the_users_own_optimizer(guard, fix):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), **fix.settings(lr=2.0))

    return optimized(guard, adam, model=pretrained_language_model(), max_steps=14)


@warning("loss-climbs", "a lower learning_rate")
def loss_of_unknown_scale_blows_up(guard):
    cls = loss_changed(lambda loss, step: loss * (3 if step < 14 else 300))
    return kit.trainer(guard, cls=cls, learning_rate=1e-4, max_steps=26)


@healthy("loss-climbs")
def a_spike_that_passes(guard):
    return kit.trainer(guard, cls=loss_changed(lambda loss, step: loss * (50 if 5 < step < 11 else 1)), max_steps=14)


@healthy("loss-climbs")
def unlearning_raises_the_loss_on_purpose(guard):
    model = pretrained_language_model()
    return language(
        guard, lambda logits, batch: -next_token(logits, batch), model=model, learning_rate=0.1, max_steps=14
    )


def new_classifier():
    return kit.bert(TOK, initializer_range=0.2)


@warning("predictions-collapsed", "learning_rate=0.001")
def classifier_gives_one_answer(guard, fix):
    settings = fix.settings(learning_rate=0.3, max_steps=50, lr_scheduler_type="constant")
    return classify(guard, coin_flips(), new_classifier(), **settings)


class FirstTokenClassifier(torch.nn.Module):
    def __init__(self, position):
        super().__init__()
        self.body, self.head, self.position = kit.llama(TOK, hf.LlamaModel), torch.nn.Linear(16, 2), position

    def forward(self, input_ids, labels):
        logits = self.head(self.body(input_ids).last_hidden_state[:, self.position])
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def pooled_at(guard, position):
    def collate(rows):
        batch = hf.DataCollatorWithPadding(TOK)(rows)
        return {name: batch[name] for name in ("input_ids", "labels")}

    return kit.trainer(
        guard,
        reviews(),
        model=FirstTokenClassifier(position),
        collator=collate,
        per_device_train_batch_size=8,
        max_steps=8,
    )


@warning("predictions-collapsed", "pool the last real token")
def causal_model_pooled_at_its_first_token(guard, fix):
    return pooled_at(guard, -1 if fix.says("pool the last real token") else 0)


@healthy("predictions-collapsed")
def causal_model_pooled_at_its_last_token(guard):
    return pooled_at(guard, -1)


def coin_flips(n=64, seed=0):
    rng = random.Random(seed)
    return [{**TOK(question), "label": rng.randrange(2)} for question, _, _ in kit.facts(n, seed)]


@healthy("predictions-collapsed", "loss-climbs")
def labels_that_cannot_be_learned(guard):
    return classify(guard, coin_flips(), new_classifier(), learning_rate=1e-3, max_steps=30)


def evaluated(guard, rows, held_out, **settings):
    return classify(
        guard,
        rows,
        new_classifier(),
        held_out=held_out,
        **{"learning_rate": 1e-2, "max_steps": 40, "eval_strategy": "steps", "eval_steps": 5, **settings},
    )


def overfitting(guard, **settings):
    return evaluated(
        guard, coin_flips(16), coin_flips(32, seed=1), **{"save_strategy": "steps", "save_steps": 5, **settings}
    )


def best_step(fix, words):
    """The step that follows these words in the fix."""
    assert fix.says(words)
    return int(re.search(rf"{words}(\d+)", fix.finding.fix)[1])


def audit_the_kept_checkpoint(fix):
    """It must have the lowest eval loss of the whole run."""
    built = overfitting(None)
    built.train()
    lowest = min(entry["eval_loss"] for entry in built.state.log_history if "eval_loss" in entry)
    kept = f"out/checkpoint-{best_step(fix, 'keep checkpoint-')}"
    built.model.load_state_dict(load_file(f"{kept}/model.safetensors"))
    assert built.evaluate()["eval_loss"] == lowest
    return audit_run(kept)


@warning("eval-loss-rises", "keep checkpoint-")
def rows_learned_by_heart(guard, fix):
    return audit_the_kept_checkpoint(fix) if fix else overfitting(guard)


@warning("eval-loss-rises", "save at each evaluation")
def rows_learned_by_heart_with_no_checkpoint(guard, fix):
    return overfitting(guard, save_strategy="no", max_steps=best_step(fix, "stop at step ") if fix else 40)


@info("eval-loss-rises", "overfitting")
def rows_learned_by_heart_and_the_best_is_loaded(guard, fix):
    return overfitting(guard, load_best_model_at_end=True, max_steps=best_step(fix, "stop at step ") if fix else 40)


@healthy("eval-loss-rises")
def eval_loss_that_falls_too(guard):
    return evaluated(guard, reviews(), reviews(n=16, seed=1))


@warning("loss-climbs", "guessing costs")
def far_past_guessing_and_then_half_way_back(guard):
    added = {**dict.fromkeys(range(2, 6), 12), **dict.fromkeys(range(6, 10), 2)}
    cls = loss_changed(lambda loss, step: loss + added.get(step, 0))
    return kit.trainer(guard, model=pretrained_language_model(), cls=cls, learning_rate=1e-5, max_steps=14)


@warning("loss-climbs", "remove maximize=True")
def optimizer_told_to_maximize(guard, fix):
    def ascending(model):
        return torch.optim.AdamW(model.parameters(), 0.05, **fix.settings(maximize=True))

    return optimized(guard, ascending, model=pretrained_language_model(), max_steps=14)


@warning("loss-climbs", "the scheduler has raised")
def warm_up_that_never_ends(guard, fix):
    def factor(step):
        return fix.value("min(1, ", 500 * step, step=step, warmup_steps=1 / 500)

    return scheduled(guard, factor, model=pretrained_language_model(), max_steps=14)


@info("eval-loss-rises", "eval_noisy_loss")
def a_second_eval_set_gets_worse_as_the_first_improves(guard):
    held_out = reviews(n=16, seed=1)
    noisy = [{**one, "label": at // 2 % 2} for at, one in enumerate(held_out)]
    return evaluated(guard, reviews(), {"new": kit.table(held_out), "noisy": kit.table(noisy)})


@warning("eval-loss-rises", "eval_validation_loss")
def rows_learned_by_heart_beside_a_train_sample(guard):
    sets = {"train": kit.table(coin_flips(16)), "validation": kit.table(coin_flips(32, seed=1))}
    return evaluated(guard, coin_flips(16), sets)


@warning("eval-loss-rises", "was best at step")
def best_evaluation_lies_far_back(guard):
    class Slow(hf.Trainer):
        def log(self, logs, *args):
            if "eval_loss" in logs:
                logs["eval_loss"] = 1 + abs(self.state.global_step - 3) / 500
            super().log(logs, *args)

    settings = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 82}
    return kit.trainer(guard, cls=Slow, held_out=kit.chat_rows(TOK, 2, seed=1), **settings)
