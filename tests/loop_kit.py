"""Training loops as users write them, on tiny models."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch.utils.data import DataLoader, TensorDataset

from tests import kit
from trainguard import guard_loop


def usual_step(parts, batch, number):
    parts.model(**batch).loss.backward()
    parts.optimizer.step()
    parts.optimizer.zero_grad()


def classifier_step(parts, batch, number):
    torch.nn.functional.cross_entropy(parts.model(batch[0]), batch[1]).backward()
    parts.optimizer.step()
    parts.optimizer.zero_grad()


@dataclass
class Parts:
    model: Any
    optimizer: Any
    loader: Any
    tokenizer: Any = None

    def guarded(self, **options):
        return guard_loop(self.model, self.optimizer, self.loader, tokenizer=self.tokenizer, **options)

    def train(self, step=usual_step, *, epochs=1, after_epoch=lambda: None, is_guarded=True, **options):
        """`step(parts, batch, number)` is the body of the loop. Returns the report."""
        with self.guarded(**options) if is_guarded else nullcontext() as guard:
            for _ in range(epochs):
                for number, batch in enumerate(self.loader, 1):
                    step(self, batch, number)
                after_epoch()
        return guard and guard.report


def language_model(rows=kit.chat_rows, *, make=kit.gpt2, edit=lambda batch: batch, lr=1e-2, **loading):
    """GPT-2 has dropout, and the loader shuffles, so both draw from torch's generator. An epoch has 12 batches."""
    tok = kit.tokenizer()
    model, pad = make(tok).train(), hf.DataCollatorForSeq2Seq(tok)
    loading = {"batch_size": 2, "shuffle": True, "collate_fn": lambda some: edit(pad(some)), **loading}
    return Parts(model, torch.optim.AdamW(model.parameters(), lr), DataLoader(rows(tok), **loading), tok)


def classifier(*layers, make_optimizer=lambda weights: torch.optim.Adam(weights, 1e-2), rows=192, **loading):
    """A plain module, with tuples for batches."""
    torch.manual_seed(0)
    features = torch.randn(rows, 8)
    data = TensorDataset(features, features[:, :3].argmax(1))
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), *layers, torch.nn.ReLU(), torch.nn.Linear(16, 3))
    return Parts(
        model, make_optimizer(model.parameters()), DataLoader(data, **{"batch_size": 16, "shuffle": True, **loading})
    )
