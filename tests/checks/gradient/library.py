"""Put a bug into library code for the length of one run, as a release of that library might have it."""

import functools
from dataclasses import replace
from unittest import mock

import transformers as hf

from tests import kit

TOK = kit.tokenizer()


def train_with_bug(trainer, owner, name, bug, *, is_fixed=False, **options):
    """Train with `bug(original, *args, **kwargs)` in place of the library's function."""
    original = getattr(owner, name)
    buggy = functools.wraps(original)(lambda *args, **kwargs: bug(original, *args, **kwargs))
    with mock.patch.object(owner, name, original if is_fixed else buggy):
        trainer.train(**options)


def rehearsing(guard):
    guard.options = replace(guard.options, rehearse=True)
    return guard


def llama(cls=hf.LlamaForCausalLM, **settings):
    """With weights large enough for its attention to matter."""
    return kit.llama(TOK, cls, **{"initializer_range": 0.2, "num_hidden_layers": 2, **settings})


def uneven_rows(n=24):
    """Each answer is one to four sentences long."""
    return [kit.chat_row(TOK, q, " ".join([a] * (1 + i % 4))) for i, (q, a, _) in enumerate(kit.facts(n))]


def language(guard, model=None, rows=None, **settings):
    model = llama() if model is None else model
    return kit.trainer(guard, rows or uneven_rows(), model=model, **{"learning_rate": 1e-4, **settings})


def labeled_rows(n=24):
    return [{"input_ids": kit.ids(TOK, q), "labels": i % 2} for i, (q, _, _) in enumerate(kit.facts(n))]
