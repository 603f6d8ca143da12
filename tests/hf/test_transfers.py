import pytest
import torch

from tests.device_kit import Device
from trainguard.hf.transfers import to_host

FLOATS = {"score": torch.tensor([[0.5], [-torch.inf]]).bfloat16(), "strided": torch.arange(9.0)[::4]}
OTHERS = {"ids": torch.tensor([[2**40, -100]]), "label": torch.tensor([True, False]), "loss": torch.tensor(1e-3)}


@pytest.mark.parametrize("tensors", [FLOATS, OTHERS, FLOATS | OTHERS], ids=["floats", "others", "all"])
def test_tensors_on_a_device_come_back_whole_in_one_transfer(tensors):
    with Device() as device:
        arrays = to_host(tensors)
    assert len(device.waits) == 1
    for name, tensor in tensors.items():
        assert arrays[name].tolist() == tensor.tolist()
        assert (arrays[name].dtype == bool) == (tensor.dtype is torch.bool)
