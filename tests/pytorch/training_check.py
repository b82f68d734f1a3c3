"""Trains imported models in the program, beside PyTorch."""

import tempfile
import unittest
from pathlib import Path

import torch
from torch import nn

import import_parity as parity
from imported_models import CASES, CLASSES, Case


class Quirks(nn.Module):
    """Has what a model of layers cannot have."""

    def __init__(self, _):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
        self.kept = nn.BatchNorm1d(6)
        self.frozen = nn.BatchNorm1d(6).requires_grad_(False)
        self.unread = nn.BatchNorm1d(6)
        self.unused = nn.Linear(2, 2)
        self.terms = nn.ParameterList(torch.randn(CLASSES, 6) / 4 for _ in range(2))
        self.first = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.register_buffer("mask", torch.full((6, 6), -torch.inf).triu(1))
        self.register_buffer("order", torch.tensor([5, 0, 3, 1, 2, 4]))

    def train(self, mode=True):
        super().train(mode)
        self.kept.eval()
        return self

    def forward(self, left, right):
        x = self.shared(left) * self.shared(self.first(right[:, self.order]))
        self.unread(x)
        x = (x[:, None] + self.mask).softmax(2).sum(1) + x
        return self.frozen(self.kept(x)) @ (self.terms[0] + self.terms[1]).T


class Noise(nn.Module):
    """Its loss for each sample is a statistic of that sample's random draws."""

    def __init__(self, statistic):
        super().__init__()
        self.statistic = statistic
        self.weight = nn.Parameter(torch.ones(64, 64))

    def forward(self, x):
        return self.statistic(x * self.weight).flatten(1).mean(1)


class NeedsRange(nn.Module):
    """Has what bf16 cannot hold, and what a careless gradient overflows on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(6, 16))
        self.head = nn.Linear(16, CLASSES)
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            waves = torch.sin(torch.relu(x @ self.frequencies))
        hidden = self.head(waves).masked_fill(x[:, :1] > 0, torch.finfo(x.dtype).min).softmax(1)
        return self.head(waves) * 4 + hidden + nn.functional.elu(x * self.scale)[:, :CLASSES] / 1e3


class TrainingCheck(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_three_ranks_train_as_pytorch_does(self):
        quirks = Case(Quirks, lambda n: {"left": torch.randn(n, 6), "right": torch.randn(n, 6)})
        for name, case in (CASES | {"quirks": quirks}).items():
            with self.subTest(name):
                agrees, figures = parity.compare(case, self.folder / name)
                self.assertTrue(agrees, figures)

    def test_dropout_is_the_same_on_any_number_of_ranks_and_bf16_is_near(self):
        for name in ("unet", "mobile", "encoder", "lstm"):
            with self.subTest(name):
                model, inputs, targets = parity.draw(CASES[name], dropout=0.2)
                job = parity.write_job(model, inputs, targets, self.folder / name)

                def train(ranks, job=job, model=model, **settings):
                    changed = job | {"train": job["train"] | settings}
                    return parity.train_in_lockstep(model, changed, ranks, self.folder / "run")

                alone = train(1)
                self.assertLess(parity.Gaps.between(train(3, recompute=True), alone).weights, 1e-5)
                self.assertLess(parity.Gaps.between(train(2, precision="bf16"), alone).loss, 0.02)

    def test_bf16_keeps_what_needs_float32(self):
        case = Case(lambda _: NeedsRange(), lambda n: {"x": 300 * torch.randn(n, 6)})
        model, inputs, targets = parity.draw(case)
        job = parity.write_job(model, inputs, targets, self.folder, lr=1e-4)
        job["train"]["precision"] = "bf16"
        ours = parity.train_in_lockstep(model, job, 1, self.folder / "run")
        theirs = parity.train_in_pytorch(model, inputs, targets, torch.float32, 1e-4)
        self.assertLess(parity.Gaps.between(ours, theirs).loss, 0.01)

    def test_draws_have_pytorchs_distributions(self):
        drop = nn.functional.dropout
        statistics = {
            "dropout": (lambda x: drop(x, 0.2) ** 2, 1.25),
            "channels": (lambda x: nn.functional.dropout1d(x, 0.2) ** 2, 1.25),
            "shared": (lambda x: x * drop(torch.ones(64, 64), 0.2) ** 2, 1.25),
            "normal": (lambda x: (x + 2 * torch.randn_like(x)) ** 2, 5),
            "uniform": (lambda x: x * torch.empty_like(x).uniform_(1, 4) ** 2, 7),
            "bernoulli": (lambda x: x * torch.bernoulli(x.detach() * 0.3), 0.3),
        }
        inputs, unused = {"x": torch.ones(40, 64, 64)}, torch.zeros(40)
        for name, (statistic, expected) in statistics.items():
            with self.subTest(name):
                model = Noise(statistic)
                job = parity.write_job(model, inputs, unused, self.folder / name)
                del job["data"]["train"]["targets"]
                job |= {"loss": {"type": "model"}, "optimizer": {"type": "sgd", "lr": 0}}
                losses = parity.train_in_lockstep(model, job, 2, self.folder / "run").losses
                self.assertAlmostEqual(sum(losses) / len(losses) / expected, 1, delta=0.03)
                self.assertGreater(len(set(losses)), 1)
