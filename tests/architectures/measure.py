"""Find out what a model does by running it. Nothing here asks trainguard."""

import bisect

import torch
import transformers as hf

from tests.architectures.rows import IGNORED, LENGTH, Labels, make_rows, sentence

_MIDDLE = LENGTH // 2
# Routing tokens to experts in other groups moves a logit by less than this share of the largest.
_ROUNDING = 2e-6


def _output(model, batch):
    torch.manual_seed(0)
    with torch.no_grad():
        return model.eval()(**batch)


def _output_for(model, row):
    return _output(model, hf.default_data_collator([row]))


def _differ(first, second):
    return bool((first - second).abs().max() > _ROUNDING * first.abs().max())


def accepts(model, row):
    try:
        _output_for(model, row)
    except Exception:
        return False
    return True


def next_token_labels(model):
    """Given one label, whether the loss is of the logits at its position or those before it. None if of neither."""
    row, token = make_rows(model, Labels.IN_PLACE)[0], 10
    row["labels"] = [token if at == _MIDDLE else IGNORED for at in range(LENGTH)]
    output = _output_for(model, row)
    before, own = -output.logits[0, _MIDDLE - 1 : _MIDDLE + 1].log_softmax(-1)[:, token]
    gaps = {Labels.IN_PLACE: abs(before - output.loss), Labels.SHIFTED: abs(own - output.loss)}
    nearest = min(gaps, key=gaps.get)
    return nearest if gaps[nearest] < 1e-5 else None


def longest_row(model, labels, up_to):
    """The most tokens that the model takes in a row, or `up_to` if it takes that many."""

    def is_refused(length):
        return not accepts(model, make_rows(model, labels, length)[0])

    if not is_refused(up_to):
        return up_to
    return LENGTH - 1 + bisect.bisect_left(range(LENGTH, up_to), True, key=is_refused)


def sees_ahead(model):
    """Whether the second half of a row changes the logits of the first."""
    row = make_rows(model, Labels.IN_PLACE)[0]
    changed = row | {"input_ids": row["input_ids"][:_MIDDLE] + sentence(99)[_MIDDLE:]}
    return _differ(*(_output_for(model, one).logits[0, :_MIDDLE] for one in (row, changed)))


def packed_examples_leak(model):
    """Whether the first example of a packed row changes the logits of the second. None if it takes no such row."""
    collator, logits = hf.DataCollatorWithFlattening(), []
    for first in (sentence(1), sentence(2)):
        try:
            logits.append(_output(model, collator([{"input_ids": first}, {"input_ids": sentence(3)}])).logits)
        except Exception:
            return None
    return _differ(*(one[0, LENGTH:] for one in logits))
