"""The CPU time that the guard adds to a real step, and where it goes."""

import statistics
import time
from collections import Counter, defaultdict

import torch
import transformers as hf

import trainguard
from tests import kit
from trainguard.checks.optimizer.watch import is_watched
from trainguard.hf.model.hooks import _Hook
from trainguard.runtime.wraps import Wrap

STEPS = 44
BATCH, AHEAD, HOOKS, LOSS, RANDOM_STATE, REST = PARTS = (
    "Taking the batch from the loader",
    "Judging the next batch, which a device hides",
    "Hooks on the model, which read its predictions",
    "Judging the loss, the norm, the weights and the scorecard",
    "Recording the random state, for a stop's checkpoint",
    "The wraps and events themselves",
)


class Stopwatch:
    """CPU time by part. Time in the methods that the guard wraps belongs to the part None."""

    def __init__(self):
        self.seconds, self._part, self._since = defaultdict(float), None, 0.0

    def timed(self, function, part):
        def call(*args, **kwargs):
            outer = self._switch(part)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(outer)

        return call

    def time_method(self, owner, name, part):
        setattr(owner, name, self.timed(getattr(owner, name), part))

    def time_wrap(self, wrap):
        around = wrap._around
        wrap._around = self.timed(
            lambda original, *args, **kwargs: around(self.timed(original, None), *args, **kwargs), REST
        )

    def take(self):
        seconds, self.seconds = self.seconds, defaultdict(float)
        return Counter({part: seconds[part] for part in PARTS})

    def _switch(self, part):
        now, outer = time.thread_time(), self._part
        self.seconds[outer] += now - self._since
        self._part, self._since = part, now
        return outer


class Laps(hf.TrainerCallback):
    """It comes after the guard. Its first lap is the time before step 1, and each later one a step."""

    def __init__(self, trainer, guard):
        self.trainer, self.guard, self.watch, self.laps = trainer, guard, Stopwatch(), []
        for event, part in (("on_train_begin", REST), ("on_pre_optimizer_step", LOSS), ("on_step_end", REST)):
            self.watch.time_method(guard, event, part)

    def on_train_begin(self, args, state, control, **kwargs):
        trainer, loop, watch = self.trainer, self.guard._loop, self.watch
        for owner in (trainer, trainer.accelerator, trainer.optimizer):
            for name, wrap in vars(owner).items():
                if isinstance(wrap, Wrap) and name != "train":
                    watch.time_wrap(wrap)
        watch.time_method(loop._reader._host, "_note", BATCH)
        watch.time_method(loop._reader, "from_loader", BATCH)
        watch.time_method(loop, "_judge_batches", BATCH)
        watch.time_method(loop._reader, "read_ahead", AHEAD)
        watch.time_method(loop, "_mark", RANDOM_STATE)
        watch.time_method(loop._watch, "watch_pass", HOOKS)
        self._call_hook = _Hook.__call__
        watch.time_method(_Hook, "__call__", HOOKS)
        self.laps.append(watch.take())

    def on_train_end(self, args, state, control, **kwargs):
        _Hook.__call__ = self._call_hook

    def on_step_end(self, args, state, control, **kwargs):
        self.laps.append(self.watch.take())


def measure(name, tokenizer, folder):
    """The report, the seconds before step 1, each step's seconds by part, and a forward and backward pass to time."""
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    guard = trainguard.TrainGuard(quiet=True)
    rows = [kit.chat_row(tokenizer, question, answer) for question, answer, _ in kit.facts(64)]
    settings = {"max_steps": STEPS, "learning_rate": 1e-5, "logging_strategy": "no", "save_strategy": "steps"}
    trainer = kit.trainer(guard, rows, tok=tokenizer, model=model, output_dir=str(folder), **settings)
    trainer.add_callback(laps := Laps(trainer, guard))
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    batch = trainer.data_collator(rows[:2])
    return guard.report, laps.laps[0].total(), laps.laps[1:], lambda: model(**batch).loss.backward()


def ordinary(steps):
    return [parts for number, parts in enumerate(steps, 1) if number > 32 and not is_watched(number)]


def watched(steps):
    return [parts for number, parts in enumerate(steps, 1) if is_watched(number, in_doubt=False)]


def median(steps, part=None):
    return statistics.median(parts.total() if part is None else parts[part] for parts in steps)
