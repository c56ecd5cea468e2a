"""A small model with every kind of counter layer, and the steps that train it."""

import torch
from machine import DEVICE
from problems import normal
from torch import nn

from logitless.counter import CounterExperts, CounterLinear, CounterOptimizer

DIM, EXPERTS = 16, 4


class Net(nn.Module):
    def __init__(self, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.first = CounterLinear(DIM, DIM, **options)
        self.router = nn.Linear(DIM, EXPERTS)
        self.experts = CounterExperts(EXPERTS, DIM, 24, **options)
        self.to(DEVICE)

    def forward(self, x, choices=None):
        x = self.first(x)
        scores = self.router(x)
        choices = scores.topk(2).indices if choices is None else choices
        # The first layer is used twice, so its gradient has two parts.
        return self.first(self.experts(x, choices, scores.gather(-1, choices).softmax(-1)))


def optimizer_for(model, **options):
    return CounterOptimizer(model, **{"lr": 0.02, "scale_lr": 0.01} | options)


def loss_of(model, seed=0, tokens=slice(None)):
    x = normal(32, DIM, seed=seed)[tokens]
    return (model(x) - x.flip(1)).square().sum() / 32


def train(model, optimizer, seeds, scheduler=None):
    for seed in seeds:
        loss_of(model, seed).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return model


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
