"""Whether more of a metric is better: from a name that leaves no doubt, or from how it moves with the loss."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np

_LOWER = "loss error err rmse mse mae mape smape rmsle msle wer cer perplexity ppl nll logloss brier"
_HIGHER = (
    "accuracy acc f precision recall auc auroc bleu sacrebleu rouge rougel rougelsum meteor chrf iou miou "
    "pearson pearsonr spearman spearmanr spearmanrho mcc matthews ndcg mrr"
)
# Words that do not change a metric's direction. Any other may, as "neg" and "reduction" do.
_NEUTRAL = (
    "eval val valid validation dev test overall mean avg average macro micro weighted balanced top at score rate "
    "root squared absolute percentage log word char character token roc correlation"
)
_LEAST_FALL = 0.05


def greater_is_better_by_name(name: str, eval_sets: Iterable[str] = ()) -> bool | None:
    """None unless every word of the name is known, and they agree."""
    for eval_set in eval_sets:
        name = re.sub(rf"^(eval_)?{re.escape(eval_set)}_", "", name)
    if re.search(r"(^|_)(1|100)?-", name):  # as in "1-wer"
        return None
    words = set(re.findall(r"[a-z]+", name.lower())) - set(_NEUTRAL.split())
    if words and words <= set(_LOWER.split()):
        return False
    return True if words and words <= set(_HIGHER.split()) else None


def greater_is_better_by_trend(values: Sequence[float], losses: Sequence[float]) -> bool | None:
    """Read from the first evaluations, for as long as the loss falls. Later, a model may overfit and still improve."""
    count = 1
    while count < len(losses) and losses[count] < losses[count - 1]:
        count += 1
    if count < 3 or losses[0] - losses[count - 1] < _LEAST_FALL * abs(losses[0]):
        return None
    moves = np.diff(values[:count])
    if not ((moves > 0).all() or (moves < 0).all()):
        return None
    # Three points fall near a line by chance more often than four do.
    least_correlation = 0.995 if count == 3 else 0.95
    if abs(np.corrcoef(values[:count], losses[:count])[0, 1]) < least_correlation:
        return None
    return bool(moves[0] > 0)
