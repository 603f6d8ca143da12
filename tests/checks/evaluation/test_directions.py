"""A metric's direction is claimed only where it leaves no doubt."""

import pytest

from trainguard.checks.evaluation.rules.metrics import greater_is_better_by_name, greater_is_better_by_trend

NAMES = {
    False: ["eval_rmse", "eval_word_error_rate", "eval_mean_squared_error", "eval_news_loss", "eval_PPL"],
    True: ["eval_accuracy", "eval_macro_f1", "eval_rougeL", "eval_top_5_acc", "eval_matthews_correlation"],
    None: ["eval_neg_mse", "eval_error_reduction", "eval_1-wer", "eval_error_f1", "eval_score", "eval_f1_gap"],
}


@pytest.mark.parametrize("direction", NAMES)
def test_by_name(direction):
    assert {greater_is_better_by_name(name, ["news"]) for name in NAMES[direction]} == {direction}


@pytest.mark.parametrize(
    ("values", "losses", "direction"),
    [
        ([3, 2, 1], [0.9, 0.6, 0.3], False),
        ([1, 2, 3], [0.9, 0.6, 0.3], True),
        ([3, 2], [0.9, 0.6], None),
        ([3, 2, 1], [0.9, 0.89, 0.88], None),  # the loss hardly moves
        ([3, 2.9, 1], [0.9, 0.6, 0.3], None),  # the metric does not follow it
        ([1, 2, 3, 4], [0.3, 0.4, 0.5, 0.6], None),  # an overfitting model whose accuracy still rises
    ],
)
def test_by_trend(values, losses, direction):
    assert greater_is_better_by_trend(values, losses) is direction
