import pytest
import torch


@pytest.fixture
def fresh_memory_is_nan(monkeypatch):
    empty = torch.empty

    def spoiled(*arguments, **options):
        tensor = empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", spoiled)
