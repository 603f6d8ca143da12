"""Read a trainer: its objective, its datasets and its schedule."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainguard.adapters.dataset.collator_probe import Split
from trainguard.adapters.model.architecture import read_model
from trainguard.adapters.rows.layout import preference_layout
from trainguard.adapters.rows.setup import Setup
from trainguard.adapters.tokenizer.vocabulary import read_tokenizer, text_tokenizer
from trainguard.adapters.trainer.loss import under_trainer, unscaled_loss
from trainguard.adapters.trainer.parameters import peak_learning_rate
from trainguard.facts.base import Origin, Task
from trainguard.facts.rows import Truncation
from trainguard.facts.training import ScheduleFacts

TRAIN = "train_dataset"
BEFORE_TRAINING = "before step 1"
PREFERENCE_TASKS = {"KTO": Task.KTO, "DPO": Task.PAIRS, "ORPO": Task.PAIRS, "CPO": Task.PAIRS, "Reward": Task.REWARD}


def tokenizer_of(trainer: Any) -> Any | None:
    return text_tokenizer(
        getattr(trainer, "processing_class" if hasattr(trainer, "processing_class") else "tokenizer", None)
    )


def trl_kind(trainer_class: type) -> str | None:
    """ "SFT" for a subclass of SFTTrainer, and so on. Unsloth's copies of TRL's classes carry a prefix."""
    theirs = (cls for cls in trainer_class.__mro__ if cls.__module__.startswith("trl.") or "Unsloth" in cls.__name__)
    return next(filter(None, (re.sub(r"^_?Unsloth|Trainer$", "", cls.__name__) for cls in theirs)), None)


def read_setup(trainer: Any) -> Setup:
    live = tokenizer_of(trainer) or text_tokenizer(getattr(trainer.data_collator, "tokenizer", None))
    tokenizer = None if live is None else read_tokenizer(live)
    model, args = read_model(trainer.model, tokenizer), trainer.args
    task = _task(trainer, model.task)
    # A preference trainer computes its own loss, which shifts, whatever the model's would do.
    model = under_trainer(model, trainer) if task.is_supervised else replace(model, custom_loss="", unshifted_loss="")
    return Setup(
        task=task,
        model=model,
        tokenizer=tokenizer,
        live_tokenizer=live,
        truncation=truncation_of(trainer),
        text_field=getattr(args, "dataset_text_field", None) or "text",
        kto_weights=(getattr(trainer, "desirable_weight", 1.0), getattr(trainer, "undesirable_weight", 1.0)),
        kto_needs_bool=kto_needs_bool(trainer),
    )


def kto_needs_bool(trainer: Any) -> bool:
    return trl_kind(type(trainer)) == "KTO" and hasattr(trainer, "get_batch_loss_metrics")


def truncation_of(trainer: Any) -> Truncation:
    args = trainer.args
    if trl_kind(type(trainer)) is None:
        return Truncation()
    setting = "max_seq_length" if not hasattr(args, "max_length") and trl_kind(type(trainer)) == "SFT" else "max_length"
    return Truncation(
        max_length=getattr(args, setting, None) or getattr(trainer, setting, None),
        setting=setting,
        keep_end=getattr(args, "truncation_mode", None) == "keep_end",
        packing=bool(getattr(args, "packing", False)),
    )


def column_names(dataset: Any) -> list[str] | None:
    """Without reading a row: a stream may not know them."""
    if isinstance(dataset, list | tuple) and dataset and hasattr(dataset[0], "keys"):
        return list(dataset[0])
    names = getattr(dataset, "column_names", None)
    return list(names) if isinstance(names, list) else None


def _task(trainer: Any, model_task: Task) -> Task:
    kind = trl_kind(type(trainer))
    if hasattr(trainer, "reward_funcs") and hasattr(trainer, "num_generations"):
        return Task.ONLINE
    layout = preference_layout(column_names(trainer.train_dataset) or ())
    task = layout[0] if layout else PREFERENCE_TASKS.get(kind or "")
    if task is not None:
        return Task.OTHER if model_task is Task.SEQ2SEQ else task
    return model_task if kind in (None, "SFT") else Task.OTHER


def kept_columns(trainer: Any) -> Collection[str] | None:
    if not trainer.args.remove_unused_columns or not hasattr(trainer, "_set_signature_columns_if_needed"):
        return None
    before = trainer._signature_columns
    trainer._set_signature_columns_if_needed()
    kept, trainer._signature_columns = trainer._signature_columns, before
    return frozenset(kept)


def has_own_loader(trainer: Any, method: str) -> bool:
    function = getattr(trainer, method, None)
    return function is not None and not re.match(r"(transformers|trl)\.", getattr(function, "__module__", None) or "")


def train_split(trainer: Any, loader: Any) -> Split:
    origin, size = Origin(TRAIN, BEFORE_TRAINING), train_batch_size(trainer)
    if has_own_loader(trainer, "get_train_dataloader"):
        collator = getattr(loader, "collate_fn", None)
        kept = getattr(collator, "signature_columns", None)  # Trainer's RemoveColumnsCollator
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or size
        return Split(origin, getattr(loader, "dataset", None), getattr(collator, "data_collator", collator), kept, size)
    return _split(trainer, origin, trainer.train_dataset, size)


def eval_splits(trainer: Any) -> list[Split]:
    args, given = trainer.args, getattr(trainer, "eval_dataset", None)
    strategy = getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", "no")
    is_used = strategy != "no" or bool(getattr(args, "eval_on_start", False))
    return [
        _split(trainer, Origin(name, BEFORE_TRAINING, is_eval=True, is_used=is_used), dataset, args.eval_batch_size)
        for name, dataset in named_eval_sets(given).items()
    ]


def named_eval_sets(given: Any) -> dict[str, Any]:
    if isinstance(given, dict):
        return {f'eval_dataset["{key}"]': dataset for key, dataset in given.items()}
    return {} if given is None else {"eval_dataset": given}


def _split(trainer: Any, origin: Origin, dataset: Any, batch_size: int) -> Split:
    truncation = truncation_of(trainer)
    # Their last map() leaves the rows in the user's order, and only filter() and shuffle() follow it.
    kind = trl_kind(type(trainer))
    is_indexed = kind in ("ORPO", "CPO") or (kind in ("SFT", "DPO", "Reward") and hasattr(trainer, "_prepare_dataset"))
    is_indexed = is_indexed and truncation.max_length is not None and not truncation.packing
    is_indexed = is_indexed and not (getattr(trainer.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    return Split(origin, dataset, trainer.data_collator, kept_columns(trainer), batch_size, is_indexed)


def train_batch_size(trainer: Any) -> int:
    return int(getattr(trainer, "_train_batch_size", None) or trainer.args.train_batch_size)


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def read_schedule(trainer: Any, loader: Any, task: Task) -> ScheduleFacts:
    """`loader` is the prepared train loader, or None before there is one."""
    args, size = trainer.args, train_batch_size(trainer)
    own_loader = has_own_loader(trainer, "get_train_dataloader")
    rows = length_of(getattr(loader, "dataset", None) if own_loader else trainer.train_dataset)
    batches = length_of(loader)
    if loader is None and rows is not None and task is not Task.ONLINE:
        batches = (math.floor if args.dataloader_drop_last else math.ceil)(rows / (size * args.world_size))
    total = args.max_steps if args.max_steps > 0 else None
    if total is None and batches:
        by_epochs = math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))
        total = by_epochs if loader is None else trainer.state.max_steps
    return ScheduleFacts(
        task=task,
        origin=Origin(detail="the training arguments"),
        rows=rows,
        batch_size=size,
        world_size=args.world_size,
        drop_last=args.dataloader_drop_last,
        batches=batches,
        accumulation=args.gradient_accumulation_steps,
        epochs=args.num_train_epochs,
        max_steps=args.max_steps,
        total_steps=total,
        warmup_steps=_warmup_steps(trainer, total or 0),
        learning_rate=peak_learning_rate(trainer),
        unscaled_loss=unscaled_loss(trainer, task) if args.gradient_accumulation_steps > 1 else "",
        has_scaling_switch=hasattr(trainer, "loss_is_scaled_for_ga"),
    )


def _warmup_steps(trainer: Any, total: int) -> int:
    """From the scheduler where there is one: the user's own may ignore the arguments."""
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if scheduler is None:
        has_warmup = trainer.args.lr_scheduler_type not in ("constant", "reduce_lr_on_plateau")
        return int(trainer.args.get_warmup_steps(total)) if has_warmup else 0
    functions = getattr(scheduler, "lr_lambdas", ())
    return max((int(getattr(one, "keywords", {}).get("num_warmup_steps", 0)) for one in functions), default=0)
