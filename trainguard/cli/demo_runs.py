"""The runs of the demo: real trainers, on a tokenizer and a model that are made on the spot."""

import logging
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any

import datasets
import tokenizers
import transformers as hf
import trl

import trainguard
from trainguard.hf.compat import tokenizer_argument
from trainguard.report import terminal, text

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SUMS = [(f"What is {a} plus {b}?", f"It is {a + b}.", f"It is {a + b + 1}.") for a in range(1, 9) for b in range(1, 5)]
_TOKENIZER = tokenizer_argument()


def play() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    tokenizer = _tokenizer()
    chats = ([{"role": "user", "content": asked}, {"role": "assistant", "content": right}] for asked, right, _ in _SUMS)
    ids = datasets.Dataset.from_dict(
        {"input_ids": [tokenizer(tokenizer.apply_chat_template(chat, tokenize=False)).input_ids for chat in chats]}
    )
    gemma_marker = tokenizer("<start_of_turn>model\n").input_ids
    masked = ids.map(lambda row: {"labels": _labels_after(row["input_ids"], gemma_marker)})

    with tempfile.TemporaryDirectory() as folder, redirect_stderr(sys.stdout):

        def supervised(data: Any, callbacks: list[Any], steps: int = 4) -> Any:
            args = _arguments(hf.TrainingArguments, folder, steps)
            collator = hf.DataCollatorForSeq2Seq(tokenizer)
            return hf.Trainer(_model(tokenizer), args, collator, data, callbacks=callbacks, **{_TOKENIZER: tokenizer})

        def kto(cls: Any, callbacks: list[Any]) -> Any:
            rows = datasets.Dataset.from_list(
                [{"prompt": asked, "completion": " " + right, "label": True} for asked, right, _ in _SUMS]
            )
            args = _arguments(trl.KTOConfig, folder, 4, max_length=64, remove_unused_columns=False)
            models = (_model(tokenizer), _model(tokenizer))
            return cls(*models, args=args, train_dataset=rows, callbacks=callbacks, **{_TOKENIZER: tokenizer})

        def classifier(callbacks: list[Any]) -> Any:
            args = _arguments(hf.TrainingArguments, folder, 100, per_device_train_batch_size=8, learning_rate=1e-3)
            model, collator = (
                _model(tokenizer, hf.LlamaForSequenceClassification),
                hf.DataCollatorWithPadding(tokenizer),
            )
            rows = _mislabeled_sums(tokenizer)
            return hf.Trainer(model, args, collator, rows, callbacks=callbacks, **{_TOKENIZER: tokenizer})

        _heading("1. Prompts are masked with Gemma's marker, in data that has another chat template")
        _attempt("Without the guard", lambda: supervised(masked, []))
        _attempt("With callbacks=[TrainGuard()]", lambda: supervised(masked, [_guard()]))
        _heading("2. A bug in the labeling marks every KTO row as desirable")
        _attempt("With KTOTrainer", lambda: kto(trl.KTOTrainer, []))
        _attempt("With GuardedKTOTrainer", lambda: kto(trainguard.GuardedKTOTrainer, [_guard()]))
        _heading("3. A classifier's texts were shuffled, and its labels were not")
        _attempt("Without the guard", lambda: classifier([]))
        _attempt("With callbacks=[TrainGuard()]", lambda: classifier([_guard()]))
        _heading("4. The first run again, masked by trainguard.mask_responses(dataset, tokenizer)")
        fixed = trainguard.mask_responses(ids, tokenizer)
        _attempt("With callbacks=[TrainGuard()]", lambda: supervised(fixed, [_guard()], steps=40))


def _guard() -> trainguard.TrainGuard:
    """The demo leaves no file behind."""
    return trainguard.TrainGuard(save_report=False)


def _heading(title: str) -> None:
    terminal.write([[], [(title, "headline")]], sys.stdout)


def _attempt(name: str, build: Callable[[], Any]) -> None:
    terminal.write([[], [(f"{name}:", "label")]], sys.stdout)
    try:
        trainer = build()
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    except trainguard.TrainGuardError as error:
        terminal.write(text.error_lines(error)[2:], sys.stdout)
    except ZeroDivisionError as error:
        print(f"ZeroDivisionError: {error}")
    else:
        losses = [f"{float(entry['loss']):.2f}" for entry in trainer.state.log_history if "loss" in entry]
        print(f"it ran to its end; the logged losses are {', '.join(losses)}")


def _labels_after(ids: list[int], marker: list[int]) -> list[int]:
    """The usual hand-written masking: nothing is trained when the marker is absent."""
    ends = (at + len(marker) for at in range(len(ids)) if ids[at : at + len(marker)] == marker)
    start = next(ends, len(ids))
    return [-100] * start + ids[start:]


def _mislabeled_sums(tokenizer: Any) -> Any:
    """Each label was to say whether the sum is over 30."""
    terms = [(a, b) for a in range(1, 31) for b in range(1, 31)]
    labels = [int(a + b > 30) for a, b in terms]
    random.Random(0).shuffle(terms)
    texts = [f"What is {a} plus {b}?" for a, b in terms]
    return datasets.Dataset.from_dict({"input_ids": tokenizer(texts).input_ids, "label": labels})


def _tokenizer() -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    learner = tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*(" ".join(row) for row in _SUMS), "user\nassistant"], learner)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=special[0],
        bos_token=special[1],
        eos_token=special[2],
        chat_template=_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def _model(tokenizer: Any, cls: Any = hf.LlamaForCausalLM) -> Any:
    hf.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    return cls(hf.LlamaConfig(vocab_size=len(tokenizer), **sizes, **ids))


def _arguments(cls: Any, folder: str, steps: int, **more: Any) -> Any:
    return cls(
        output_dir=folder,
        max_steps=steps,
        logging_steps=steps // 4,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        **{"per_device_train_batch_size": 4, "learning_rate": 1e-2, **more},
    )
