from copy import deepcopy

import pytest
import torch

from relax_core.modeling.cpu_linear import speed_up_linear_layers


@pytest.mark.parametrize("shape", [(1, 24), (1, 37, 24), (0, 24)])
@pytest.mark.parametrize("frozen", [False, True])
def test_outputs_and_gradients_equal_those_of_torchs_own_layer(shape, frozen):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Linear(40, 7, bias=False))
    plain[1].requires_grad_(not frozen)
    fast, rows = deepcopy(plain), torch.randn(shape)
    speed_up_linear_layers(fast)
    results = []
    for model in (plain, fast):
        output = model(rows).mul_(2)
        output.square().sum().backward()
        results.append((output, [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*results)
