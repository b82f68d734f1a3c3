"""What from_torch must refuse, because Lockstep would train it wrongly or not at all."""

import copy
import random
import tempfile
import unittest
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import lockstep


class Between(nn.Module):
    """Applies `function(module, x)` between two linear layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 3)
        self.function = function
        self.calls = 0
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def with_hook(hook):
    def function(_, x):
        if x.requires_grad:
            x.register_hook(hook)
        return x

    return function


def counts(factor):
    def function(module, x):
        module.calls += 1
        return x * factor(module.calls)

    return function


def averages(module, x):
    module.average.add_(0.1)
    return x - module.average


def unknown_ops(_, x):
    x = torch.lgamma(x.abs() + 1)
    return torch.sort(x, dim=1).values


class RefusalsCheck(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.parent = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.folder = self.parent / "exported"

    def refusal(self, model, *parts, examples=None):
        model = model if isinstance(model, nn.Module) else Between(model)
        with self.assertRaises(lockstep.Error) as caught:
            lockstep.from_torch(
                model, torch.randn(3, 4) if examples is None else examples, self.folder
            )
        for part in parts:
            self.assertIn(part, str(caught.exception))
        self.assertEqual(list(self.parent.iterdir()), [])

    def test_a_custom_backward_function(self):
        self.refusal(
            lambda _, x: Reversal.apply(x), "gradient of 'first.bias'", "autograd.Function"
        )

    def test_a_custom_backward_function_that_is_right_is_taken(self):
        lockstep.from_torch(Between(lambda _, x: Square.apply(x)), torch.randn(3, 4), self.folder)

    def test_gradient_hooks(self):
        self.refusal(with_hook(lambda g: g / 2), "gradient of 'first.bias'", "hook")
        self.refusal(with_hook(lambda g: g.clamp(-100, 100)), "gradient of 'first.bias'")
        model = Between(lambda _, x: x)
        model.last.weight.register_hook(lambda g: g / 2)
        self.refusal(model, "'last.weight' has a gradient hook")

    def test_pythons_random_numbers(self):
        self.refusal(lambda _, x: x * random.random(), "differs", "Python state")
        self.refusal(lambda _, x: x * (random.random() > 1e-9), "Python's `random`")

    def test_a_python_counter(self):
        self.refusal(counts(lambda calls: calls), "attribute 'calls'")
        self.refusal(counts(lambda calls: calls < 1000), "attribute 'calls'")

    def test_a_buffer_that_the_model_changes(self):
        self.refusal(averages, "'average'", "only batch norm", "module.average.add_(0.1)")

    def test_all_unknown_ops_at_once_with_their_lines(self):
        line = unknown_ops.__code__.co_firstlineno
        self.refusal(
            unknown_ops,
            f"aten.lgamma, at {__file__}:{line + 1} (x = torch.lgamma(x.abs() + 1))",
            f"aten.sort, at {__file__}:{line + 2}",
        )

    def test_an_unknown_op_that_nothing_reads_is_left_out(self):
        model = Between(lambda module, x: (unknown_ops(module, x), x)[1])
        lockstep.from_torch(model, torch.randn(3, 4), self.folder)

    def test_mixing_of_samples(self):
        self.refusal(lambda _, x: x - x.mean(0), "mixes samples", "mean works across", "x.mean(0)")
        self.refusal(lambda _, x: x.softmax(0), "mixes samples", "softmax works")
        self.refusal(lambda _, x: (x @ x.T) @ x, "mixes samples", "matmul works")
        self.refusal(lambda _, x: x / x.shape[0], "mixes samples")
        self.refusal(lambda _, x: x.reshape(6, -1).T, "mixes samples")
        self.refusal(lambda m, x: x.roll(1, 0) if m.training else x, "train mode", "roll works")
        # Without batch_first, attention takes the batch for the sequence.
        encoder = nn.TransformerEncoderLayer(4, 2, 8)
        self.refusal(encoder, "mixes samples", examples=torch.randn(3, 5, 4))

    def test_mixing_that_the_examples_would_hide(self):
        def swaps(_, x):
            return torch.where(torch.rand_like(x) < 0.15, x[torch.arange(x.shape[0]).flip(0)], x)

        self.refusal(swaps, "mixes samples")
        self.refusal(lambda _, x: x + 0 * x.abs().max(), "mixes samples", "max works")
        encoder = nn.TransformerEncoderLayer(4, 2, 8)
        self.refusal(encoder, "mixes samples", examples=torch.eye(4)[None])

    def test_a_branch_on_the_size_of_the_batch(self):
        self.refusal(lambda _, x: x if x.shape[0] <= 16 else x.tanh(), "a batch of 17")

    def test_what_a_head_of_zeros_would_hide(self):
        model = Between(lambda _, x: Reversal.apply(x))
        nn.init.zeros_(model.last.weight)
        self.refusal(model, "autograd.Function")

    def test_a_generator_of_the_models_own(self):
        model = Between(lambda module, x: x * (module.chance.random() > 1e-9))
        model.chance = random.Random(0)
        self.refusal(model, "attribute 'chance'")

    def test_an_unknown_draw_is_named(self):
        self.refusal(lambda _, x: F.gumbel_softmax(x), "cannot import", "exponential")

    def test_a_part_in_eval_mode_needs_a_choice(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout().eval())
        self.refusal(model, "'1' is in eval mode", "keep_modes")
        lockstep.from_torch(model, torch.randn(2, 4), self.folder, keep_modes=True)
        self.assertNotIn("dropout", (self.folder / "graph.json").read_text())

    def test_an_output_without_a_row_for_each_sample(self):
        class TwoTowers(nn.Linear):
            def forward(self, x):
                return super().forward(x) @ F.normalize(x).T

        self.refusal(TwoTowers(4, 4), "mixes samples", "matmul works")

    def test_what_depends_on_values(self):
        self.refusal(lambda _, x: x if x.sum() > 0 else -x, "torch.export", "x.sum() > 0")
        self.refusal(lambda _, x: torch.stack([row.exp() for row in x]), "one batch size")
        self.refusal(lambda m, x: x + m.first.bias[m.first.bias > 0].sum(), "depends on the values")

    def test_bad_examples(self):
        self.refusal(nn.LazyLinear(2), "call it once")
        self.refusal(lambda _, x: x.sigmoid().mul_(2), "fails on the examples", "inplace")
        self.refusal(nn.Linear(5, 2), "fails on the examples", "shapes")
        self.refusal(
            nn.Bilinear(4, 4, 2), "is [3, 4]", examples=(torch.ones(3, 4), torch.ones(2, 4))
        )
        self.refusal(nn.Embedding(4, 4), "two different samples", examples=torch.zeros(1, 3).long())
        self.refusal(nn.LSTM(4, 4, batch_first=True), "3 tensors", examples=torch.randn(2, 3, 4))

    def test_one_sample_of_zeros_is_enough_and_the_model_is_unchanged(self):
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()).double().eval()
        before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        with torch.inference_mode():
            lockstep.from_torch(model, torch.zeros(1, 4), self.folder)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        self.assertFalse(model.training)
        self.assertTrue(torch.equal(seed, torch.get_rng_state()))
        self.assertIn('"op": "dropout"', (self.folder / "graph.json").read_text())

    def test_only_an_earlier_import_is_replaced(self):
        for _ in range(2):
            lockstep.from_torch(nn.Linear(4, 2), torch.randn(2, 4), self.folder)
        (self.folder / "reference.safetensors").unlink()
        with self.assertRaisesRegex(lockstep.Error, "did not write"):
            lockstep.from_torch(nn.Linear(4, 2), torch.randn(2, 4), self.folder)
