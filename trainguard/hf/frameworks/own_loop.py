"""A training loop of the user's own, which has no TrainingArguments. Its findings are put in the words of torch."""

from trainguard.hf.frameworks.profile import Loss, Profile, Remedy, SettingNames, TrainerKind

_RENAMED = {
    "learning_rate": "lr",
    "data_collator": "collate_fn",
    "dataloader_drop_last": "drop_last",
    "dataloader_num_workers": "num_workers",
    "per_device_train_batch_size": "batch_size",
    "warmup_steps": "num_warmup_steps",
}
_AUTOCAST = 'run the forward pass under torch.autocast("cuda", torch.bfloat16)'
_REWORDED = {
    r"set (fp16=False and |fp16=True or )?bf16=True( in place of fp16=True)?": _AUTOCAST,
    r"set (gradient_checkpointing_kwargs=\{.*?\})": r"call model.gradient_checkpointing_enable(\1)",
    r"set optim=\S+ and": "use torch.optim.AdamW with",
    r"max_grad_norm=1\.0": "clip_grad_norm_(model.parameters(), 1.0)",
    r"and grad_norm in the log, at max_grad_norm": "and the gradient norm, at the clipping",
    r"(the )?gradient_accumulation_steps": "the batches in a step",
    r" as eval_dataset, set eval_strategy,": ", evaluate on them,",
    r",? and set remove_unused_columns=False": "",
    r", and read a row with trainguard\.show\(trainer\)": ", and decode a row",
    r", or let Trainer do it": "",
    r", and pass both as optimizers=\(optimizer, scheduler\)": ", and call scheduler.step() after optimizer.step()",
    r", and pass it as optimizers=\(optimizer, None\); .*": ", or call optimizer.add_param_group() with them",
    r"remove that call of zero_grad\(\); Trainer clears.*": "call zero_grad() after optimizer.step()",
    r"let Trainer wrap the model, and do not replace or unwrap it": "wrap it in that, and call the wrapper",
    r"compute_loss calls self\.model or model\.module": "the loop calls model.module",
    r"call the `model` argument of compute_loss, outside": "call the DDP wrapper, and end each step outside",
    r"before train\(\)": "before DDP wraps the model",
    r"get_train_dataloader returns a loader that is": "the loader is",
    r"return self\.accelerator\.prepare": "use accelerator.prepare",
    r"Trainer does not shuffle": "a DataLoader does not shuffle",
    r"it has too few indices": "next(iter(loader)) starts it anew for each batch, or it has too few indices",
    r"give it one weight or index": "iterate the loader with `for`; give its sampler one weight or index",
    r"; it goes .*?before the trainer is built": "; it goes where the rows are tokenized",
    r"before building the trainer": "before building the optimizer",
    r", and in the training arguments if they set it": "",
    r"neither Trainer nor": "neither the loader nor",
    r"the trainer has no tokenizer": "guard_loop was given no tokenizer",
    r"a callback( of yours)?": "your code",
}
_REMEDIES = {
    "stream-exhausted": Remedy(
        "check the filter or the path that made the data, and make a new generator for each pass"
    )
}
_ONLY_OF_A_TRAINER = ("no-model-inputs", "labels-missing", "loss-ignores-accumulation", "model-split-under-ddp")

KIND = TrainerKind(
    loss=Loss.OF_LOOP,
    settings=SettingNames(renamed=_RENAMED, reworded=_REWORDED),
    removes_columns=False,
    read_remedies=lambda loop: {**_REMEDIES, **loop.data.remedies},
    lacks_checks=frozenset(_ONLY_OF_A_TRAINER),
)

PROFILE = Profile("a loop of your own", r"trainguard\.hf\.trainer\.own_loop", {"OwnLoop": KIND})
