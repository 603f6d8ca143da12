"""One bad value is found wherever it is, and what cannot be read is never called bad."""

import pytest
import torch

from trainguard.weights.finite import has_nan, is_finite


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_is_found_at_any_place(dtype, value):
    for place in range(135):
        tensor = torch.ones(9, 15, dtype=dtype)
        assert is_finite(tensor)
        tensor.view(-1)[place] = value
        for view in (tensor, tensor.T):
            assert not is_finite(view) and has_nan(view) == (value is torch.nan)


def test_what_has_no_values_to_read_counts_as_finite():
    unreadable = [None, torch.ones(0), torch.ones(2, device="meta"), torch.arange(3), torch.nn.UninitializedBuffer()]
    assert all(is_finite(tensor) and not has_nan(tensor) for tensor in unreadable)
