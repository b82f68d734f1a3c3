"""Writes the imported models of tests/models/graphs, for the tests that have no PyTorch.

They are files of version 1, which every later Lockstep must read, so add new ones rather than
write these again.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lockstep


class Mixed(nn.Module):
    """Has every op of the format, and a tied, a frozen and an unused parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(
                nn.ConvTranspose2d(4, 4, 2, 2),
                nn.GroupNorm(2, 4),
                nn.Hardswish(),
                nn.Dropout2d(0.2),
            ),
            *(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AvgPool2d(3), nn.Flatten()),
            nn.Linear(16, 8),
        )
        self.tokens = nn.Embedding(3, 8)
        self.positions = nn.Embedding(6, 8).requires_grad_(False)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, 0.1, batch_first=True)
        self.rnn = nn.LSTM(8, 8, batch_first=True)
        self.norm = nn.RMSNorm(8)
        self.head = nn.Linear(8, 3)
        self.head.weight = self.tokens.weight
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, image: Tensor, ids: Tensor, mask: Tensor) -> Any:
        x = self.tokens(ids) + self.positions(mask.long().cumsum(1))
        x = self.rnn(self.encoder(x, src_key_padding_mask=~mask))[0]
        x = torch.cat([self.image(image)[:, None], x], 1)
        x = (x @ x.mT).softmax(2) @ x
        if self.training:
            x = x + torch.randn_like(x) / 10
        return F.log_softmax(self.head(self.norm(x.max(1).values)), 1)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    mlp = nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(), nn.Linear(6, 3)
    )
    lockstep.from_torch(mlp, torch.randn(3, 4), folder / "mlp")
    mask = torch.arange(5) < torch.tensor([[5], [2], [3]])
    examples = torch.randn(3, 2, 4, 4), torch.randint(3, (3, 5)), mask
    lockstep.from_torch(Mixed(), examples, folder / "mixed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
