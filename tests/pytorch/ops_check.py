"""Imports small formulas. from_torch has the program repeat PyTorch's outputs and gradients."""

import json
import math
import tempfile
import unittest

import torch
import torch.nn.functional as F
from torch import nn

import lockstep


class Formula(nn.Module):
    """Applies a function to [N, 4, 6, 6], which depends on a weight and is laid out either way."""

    def __init__(self, function, channels_last):
        super().__init__()
        self.function = function
        self.first = nn.Conv2d(4, 4, 1) if channels_last else nn.Linear(6, 6)
        self.w = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return self.function(self.first(x), self.w)


def assigned(x, w):
    y = x.clone()
    row = y[:, 1]
    y[:, :, 2:4] = x[:, :, :2] * w[0]
    y[:, :, ::2, 1::3] += 1
    y.transpose(2, 3)[:, 0].mul_(w[1])
    y[:, [0, 3]] = x[:, 1:3]
    y[y > 1] = 0.5
    y.view(-1, 144)[:, :50].tanh_()
    return y + row[:, None]


def filled_in_steps(x, w):
    out = torch.zeros(x.shape[0], 6, 6)
    state = x.new_zeros(x.shape[0], 6)
    for step in range(6):
        state = torch.tanh(state @ w + x[:, 0, step])
        out[:, step] = state
    return out


def without_gradient(x, w):
    with torch.no_grad():
        scale = x.abs().mean((2, 3), keepdim=True)
    return x / scale + x.detach() * w


def pairs_in_one_batch(x, w):
    first, second = (torch.cat([x[:, 0], x[:, 1]]) @ w).split(x.shape[0])
    return first * second


def one_row(x, w):
    """As in a transformer's last block, with operands that are broadcast or read whole too."""
    y = F.layer_norm(x + F.dropout(F.linear(x, w, w[0]), 0.1) * w + x[:, :, :1], [6], w[1], w[2])
    y = F.rms_norm(y + F.linear(F.gelu(F.linear(y, w)), w), [6])
    return y[:, :, 2] + y[:, :, 2].tanh() + (x * w[:, :1]).sigmoid()[:, :, 1::2].sum(2)


def parts_that_need_the_whole(x, w):
    twice = x.tanh()
    return (
        F.linear(x, w)[..., 1]
        + F.layer_norm(x, [6, 6])[:, :, 0]
        + twice[:, :, 0] * twice[:, :, 1]
        + twice[..., 0]
        + x.softmax(2)[:, :, 3]
    )


FORMULAS = {
    "activations": lambda x, w: (
        sum(
            f(x * 3)
            for f in (F.elu, F.selu, F.celu, F.mish, F.softplus, F.softsign, F.logsigmoid, F.relu6)
            + (F.hardswish, F.hardsigmoid, F.hardtanh, F.silu, F.gelu, F.tanhshrink, F.leaky_relu)
        )
        + F.gelu(x, approximate="tanh")
        + F.prelu(x, w[0, :4])
    ),
    "functions": lambda x, w: (
        (
            x.sin() * w.cos()
            + x.erf()
            + x.exp()
            - x.expm1() / 3
            + (x.abs() + 1).log()
            + x.abs().log1p()
        )
        + (x * x + 1).rsqrt() * (w.abs() + 1).sqrt()
        + (x.abs() + 0.5) ** w.tanh()
        + 2**x
        + x**3
        + (1 - x) / (w.square() + 1)
        + x.sign() * x.floor()
        + x % 0.7
    ),
    "more_functions": lambda x, w: (
        x.sinh()
        + x.cosh() * (x / 4).tan()
        + x.exp2()
        + (x * x + 1).log2() * (w * w + 1).log10()
        + F.celu(x, 0.5)
        + F.elu(x, 2)
        + torch.distributions.Normal(x, w.exp()).rsample()
    ),
    "angles": lambda x, w: (
        (x * 9).atan() + (x.tanh() * 0.99).asin() * (x * w).sin().mul(0.99).acos() + x.atan2(w)
    ),
    "products_along_axes": lambda x, w: (
        (x * w).relu().prod(-1, keepdim=True) + x[:, :3].prod(1, keepdim=True) * w[0].prod()
    ),
    "choices": lambda x, w: (
        torch.where((x > 0) & ~(w < -1) | (x <= -1), x, w)
        + x.clamp(-0.5, 0.5)
        + x.clamp(min=w)
        + torch.maximum(x, w)
        + x.masked_fill(x.ge(0.3), 2)
        + x.tril()
        + torch.lerp(x, w, 0.3)
    ),
    "reductions": lambda x, w: (
        x.sum((1, 3))
        + x.mean(1).amax(1)
        + x.max(3).values[:, 0]
        + x.min(1)[0].std(2)
        + x.var((1, 2), unbiased=False)
        + x.logsumexp((1, 2))
        + x.norm(dim=(1, 2))
        + x.norm(1, dim=1).cumsum(1)[:, 3]
        + x.argmax(1)[:, 0]
    ),
    "softmaxes": lambda x, w: x.softmax(1) + x.log_softmax(-1) + F.normalize(x, dim=2),
    "views": lambda x, w: (
        x.permute(0, 3, 1, 2).reshape(-1, 12, 12).transpose(1, 2)[:, 1::2, -5:]
        + x.flatten(1)[:, 7:37].view(-1, 6, 5)
        + x.movedim(1, -1).unbind(2)[1].repeat(1, 1, 2)[..., :5]
    ),
    "joins": lambda x, w: (
        torch.cat([*reversed(x.split([1, 3], 1)), w.expand(x.shape[0], 1, 6, 6), F.glu(x, 1)], 1)
        + torch.stack(x.chunk(2, 1), 2).sum((1, 2))[:, None]
    ),
    "shuffles": lambda x, w: (
        F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(2), 2)
        + x.roll((1, -2), (2, 3))
        + x.view(-1, 2, 2, 6, 6).transpose(1, 2).reshape(-1, 4, 6, 6)
    ),
    "windows": lambda x, w: (
        x.unfold(2, 3, 2).flatten(1)[:, :100] + F.unfold(x, 2).flatten(1)[:, :100]
    ),
    "pads": lambda x, w: (
        sum(
            F.pad(x, (1, 2, 2, 0), mode)
            for mode in ("constant", "reflect", "replicate", "circular")
        )
        + F.pad(x, (-1, 4, 1, 1), value=1.5)
    ),
    "resizes": lambda x, w: (
        sum(
            F.interpolate(x, (9, 4), mode=mode)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        )
        + F.interpolate(x, scale_factor=(1.5, 0.7), mode="bilinear", align_corners=True)
        + F.interpolate(x[:, :, 0], 4, mode="linear")[:, :, None]
    ),
    "pools": lambda x, w: (
        F.max_pool2d(x.relu(), 3, 2, ceil_mode=True)
        + F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        + F.adaptive_max_pool2d(x, 3)
        + (F.max_pool1d(x[:, 0], 2) + F.adaptive_avg_pool1d(x[:, 1], 3))[:, :4, None]
    ),
    "convolutions": lambda x, w: (
        F.conv2d(x, w[:4, :4].reshape(4, 1, 2, 2), padding="same", groups=4)
        + F.conv1d(x[:, 0], w[:, :, None].repeat(1, 1, 3), w[0], padding=2, dilation=2)[:, None]
        + F.conv_transpose2d(x, w.view(4, 1, 3, 3), w[0, :1], 2, 1, 1)[:, :, 3:9, ::2]
    ),
    "products": lambda x, w: (
        x @ w
        + w @ x
        + x @ x.mT
        + (x @ w[0])[..., None]
        + torch.einsum("nchw,ndhw,cd->nhw", x, x, w[:4, :4])[:, None]
        + torch.baddbmm(w, x[:, 0], x[:, 1], alpha=0.5)[:, None]
        + torch.addmm(w[0], x.reshape(-1, 6), w).view_as(x)
    ),
    "norms": lambda x, w: (
        F.layer_norm(x, (6, 6), w, w.T)
        + F.layer_norm(x.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2)
        + F.rms_norm(x, (6,), w[0])
        + F.group_norm(x, 2, w[1, :4])
        + F.instance_norm(x)
        + F.batch_norm(w[None], None, None, training=True)
    ),
    "attention": lambda x, w: (
        F.scaled_dot_product_attention(x, x * w, x, is_causal=True)
        + F.scaled_dot_product_attention(x, x, x * 2, w, scale=0.3)
        + F.scaled_dot_product_attention(x, x, x, x[:, :1] > 0.2)
        + F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True)
        + F.scaled_dot_product_attention(x, x[:, :, :3], x[:, :, 3:], x[:, :1, :, :3] > 0)
    ),
    "indices": lambda x, w: (
        x.gather(3, x.argmax(1, keepdim=True).expand_as(x))
        + w[x.argmin(3)]
        + x[torch.arange(x.shape[0]), x[:, :, 0, 0].argmax(1)][:, None]
        + x[:, [3, 0, 0, -1]]
        + x.index_select(2, torch.tensor([5, 4, 4, 0, 1, 2]))
        + F.one_hot(x.argmax(2), 6)
        + F.embedding_bag(x[:, 0].argmax(2), w, mode="mean", padding_idx=1)[:, None, None]
    ),
    "losses": lambda x, w: (
        F.cross_entropy(x[:, 0, 0], x[:, 1, 0].argmax(1), reduction="none")
        + F.mse_loss(x, w.expand_as(x), reduction="none").mean((1, 2, 3))
        + F.binary_cross_entropy_with_logits(
            x[:, 2, 0, 0], x[:, 3, 0, 0].sigmoid(), reduction="none"
        )
        + F.cosine_similarity(x[:, 0, 0], x[:, 1, 1])
    ),
    "draws": lambda x, w: (
        F.dropout(x, 0.2) * F.dropout(w, 0.5)
        + F.dropout2d(x, 0.3)
        + torch.randn_like(x) * torch.rand(x.shape[0], 1, 1, 1)
        + x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.8).div_(0.8)
    ),
    "casts": lambda x, w: (x * 3).long() // 2 + (x > 0).float() * x.double().float() / math.pi,
    "whole_numbers": lambda x, w: (
        x * (x * 2).detach().prod(1, True, dtype=torch.int64)
        + x.detach().sum(2, True, dtype=torch.int64) * x.detach().cumsum(3, dtype=torch.int64)
        + torch.atan2(-x.long(), -1 - x.long().abs())
    ),
    "assigned": assigned,
    "filled_in_steps": filled_in_steps,
    "without_gradient": without_gradient,
    "pairs_in_one_batch": pairs_in_one_batch,
    "one_row": one_row,
    "parts_that_need_the_whole": parts_that_need_the_whole,
}


class OpsCheck(unittest.TestCase):
    def test_the_program_computes_what_pytorch_does(self):
        for seed, (name, function) in enumerate(FORMULAS.items()):
            for channels_last in (False, True):
                with self.subTest(name, channels_last=channels_last):
                    torch.manual_seed(seed)
                    model = Formula(function, channels_last)
                    with tempfile.TemporaryDirectory() as folder:
                        lockstep.from_torch(model, torch.randn(3, 4, 6, 6), folder)

    def test_rows_that_nothing_reads_are_not_computed(self):
        with tempfile.TemporaryDirectory() as folder:
            graph = lockstep.from_torch(Formula(one_row, True), torch.randn(3, 4, 6, 6), folder)
            nodes = json.loads((graph / "graph.json").read_text())["training"]["nodes"]
        self.assertEqual([n["shape"] for n in nodes if n["op"] == "linear"], [[1, 4, 1, 6]] * 3)
