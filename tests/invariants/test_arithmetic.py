import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainguard import TrainGuardError, kto_weight_bounds, masked_mean, steps_per_epoch

counts, weights = st.integers(1, 10**6), st.floats(0.01, 100)


def test_masked_mean_leaves_masked_values_out_of_the_value_and_the_gradient():
    values = torch.tensor([[1.0, torch.nan], [3.0, torch.inf]], requires_grad=True)
    mean = masked_mean(values, torch.tensor([1, 0]))
    mean.backward()
    assert mean.item() == 2 and values.grad.tolist() == [[0.5, 0], [0.5, 0]]


def test_masked_mean_counts_past_what_half_precision_can():
    assert (
        masked_mean(torch.full((100_000,), 3.0, dtype=torch.float16), torch.ones(100_000, dtype=torch.float16)).item()
        == 3
    )


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda: masked_mean(torch.ones(3), torch.zeros(3)), "zero-loss-denominator"),
        (lambda: masked_mean(torch.ones(0), torch.ones(0)), "zero-loss-denominator"),
        (lambda: masked_mean(torch.tensor([torch.nan]), torch.ones(1)), "non-finite-loss"),
        (lambda: kto_weight_bounds(113_538, 0), "kto-one-class"),
        (lambda: kto_weight_bounds(0, 0), "kto-one-class"),
        (lambda: kto_weight_bounds(5, 5, undesirable_weight=0), "kto-zero-weight"),
        (lambda: steps_per_epoch(0, 8), "no-steps"),
        (lambda: steps_per_epoch(7, 8, drop_last=True), "no-steps"),
        (lambda: steps_per_epoch(7, 0), "no-steps"),
    ],
)
def test_each_division_by_zero_is_a_finding(call, code):
    with pytest.raises(TrainGuardError) as caught:
        call()
    assert [finding.code for finding in caught.value.findings] == [code]
    assert "ignore=" not in str(caught.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda: masked_mean(torch.ones(2, 3), torch.ones(2)),
        lambda: kto_weight_bounds(-1, 2),
        lambda: steps_per_epoch(-1, 2),
    ],
)
def test_nonsense_is_refused(call):
    with pytest.raises(ValueError, match=r"shape|negative"):
        call()


def test_kto_bounds_of_a_known_case():
    bounds = kto_weight_bounds(100, 300)
    assert bounds.desirable == pytest.approx((3, 4)) and bounds.undesirable == pytest.approx((1 / 4, 1 / 3))
    assert not bounds.balanced and kto_weight_bounds(5, 5).balanced and not kto_weight_bounds(5, 5, 2.0).balanced


@given(counts, counts, weights, weights)
def test_either_bound_balances_the_classes(good, bad, good_weight, bad_weight):
    bounds = kto_weight_bounds(good, bad, good_weight, bad_weight)
    assert all(kto_weight_bounds(good, bad, weight, bad_weight).balanced for weight in bounds.desirable)
    assert all(kto_weight_bounds(good, bad, good_weight, weight).balanced for weight in bounds.undesirable)
    assert not kto_weight_bounds(good, bad, bounds.desirable[0] * 0.99, bad_weight).balanced


@given(st.integers(8, 500), st.integers(1, 8), st.booleans())
def test_steps_per_epoch_is_the_length_of_a_real_loader(rows, size, drop_last):
    assert steps_per_epoch(rows, size, drop_last=drop_last) == len(
        torch.utils.data.DataLoader(range(rows), size, drop_last=drop_last)
    )


def test_a_stop_survives_being_raised_again_from_its_text():
    """As DataParallel does for a replica, and a loader for a worker."""
    try:
        masked_mean(torch.ones(1), torch.zeros(1))
    except TrainGuardError:
        caught = torch._utils.ExceptionWrapper(where="in replica 0 on device 0")
    with pytest.raises(TrainGuardError, match="every token is masked") as raised:
        caught.reraise()
    assert [finding.code for finding in raised.value.findings] == ["zero-loss-denominator"]
