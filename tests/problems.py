"""Random layers and their statistics, for tests of the solver."""

import torch

from quant import solver


def layer(outputs, inputs, tokens=512, seed=0):
    """Weights, and inputs that are correlated and of very unequal size."""
    torch.manual_seed(seed)
    mixing = torch.eye(inputs) + torch.randn(inputs, inputs) / inputs**0.5
    x = torch.randn(tokens, inputs) @ mixing * torch.randn(inputs).mul(0.7).exp()
    return torch.randn(outputs, inputs) * 0.1, x


def statistics_of(x):
    statistics = solver.Statistics(x.shape[1], x.device)
    for chunk in x.split(100):
        statistics.add(chunk)
    return statistics


def hessian(x):
    return statistics_of(x).hessian()
