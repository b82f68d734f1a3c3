"""Small models of the kinds that people bring, with examples of their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 5
VOCABULARY = 40
LENGTH = 12

Inputs = dict[str, Tensor]


@dataclass
class Case:
    build: Callable[[float], nn.Module]  # Takes the rate of dropout.
    inputs: Callable[[int], Inputs]  # Takes the number of samples.
    targets: tuple[int, ...] = ()  # The shape of one sample's classes.
    lr: float = 0.01


def images(name: str = "x", size: int = 16) -> Callable[[int], Inputs]:
    return lambda count: {name: torch.randn(count, 3, size, size)}


def ids(count: int) -> Inputs:
    return {"input_ids": torch.randint(2, VOCABULARY, (count, LENGTH))}


def padded_ids(count: int) -> Inputs:
    mask = (torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (count, 1))).long()
    return {"input_ids": ids(count)["input_ids"] * mask, "attention_mask": mask}


def mlp(p: float) -> nn.Module:
    hidden = [nn.Linear(10, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(p)]
    return nn.Sequential(*hidden, nn.Linear(32, CLASSES))


class SmallUNet(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.second = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.LeakyReLU()
        )
        self.bottom = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(16, 16, 1), nn.Dropout2d(p))
        self.up = nn.ConvTranspose2d(32, 8, 2, stride=2)
        self.head = nn.Conv2d(16, CLASSES, 1)

    def forward(self, x: Tensor) -> Any:
        first = self.first(x)
        second = self.second(first)
        bottom = F.interpolate(self.bottom(second), size=second.shape[2:], mode="bilinear")
        up = F.pad(self.up(torch.cat([second, bottom], 1)), (0, 1, 0, 1))
        return self.head(torch.cat([first, up], 1))


def small_resnet(_: float) -> nn.Module:
    from torchvision.models.resnet import BasicBlock

    stem = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES)]
    return nn.Sequential(*stem, BasicBlock(8, 8), *head)


def resnet10(_: float) -> Any:
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=CLASSES)


def mobile_blocks(p: float) -> nn.Module:
    from torchvision.models.convnext import CNBlock
    from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig

    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2), nn.ReLU6(inplace=True)),
        InvertedResidual(
            InvertedResidualConfig(16, 3, 32, 16, True, "HS", 1, 1, 1), nn.BatchNorm2d
        ),
        CNBlock(16, 0.5, p),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)),
    )


class Encoder(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.positions = nn.Parameter(torch.randn(1, 20, 32) / 10)
        layer = nn.TransformerEncoderLayer(32, 4, 64, p, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, input_ids: Tensor) -> Any:
        x = self.tokens(input_ids) + self.positions[:, : input_ids.shape[1]]
        return self.head(self.encoder(x, src_key_padding_mask=input_ids == 0).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind: Any, p: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 16)
        self.rnn = kind(16, 24, num_layers=2, dropout=p, batch_first=True, bidirectional=True)
        self.head = nn.Linear(48, CLASSES)

    def forward(self, input_ids: Tensor) -> Any:
        return self.head(self.rnn(self.tokens(input_ids))[0][:, -1])


def from_transformers(name: str, task: str, **settings: Any) -> Callable[[float], nn.Module]:
    def build(p: float) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(name, num_labels=CLASSES, **settings)
        for key, value in config.to_dict().items():
            if isinstance(value, float) and any(word in key for word in ("drop", "pdrop")):
                setattr(config, key, p)
        config.use_cache = False
        return getattr(transformers, f"AutoModelFor{task}").from_config(config)

    return build


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "intermediate_size": 64, "vocab_size": VOCABULARY, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True}

CASES = {
    "mlp": Case(mlp, lambda count: {"input": torch.randn(count, 10)}),
    "unet": Case(SmallUNet, images(size=17), (17, 17)),
    "resnet": Case(small_resnet, images("input")),
    "mobile": Case(mobile_blocks, images("input")),
    "encoder": Case(Encoder, lambda count: {"input_ids": padded_ids(count)["input_ids"]}),
    "lstm": Case(lambda p: Recurrent(nn.LSTM, p), ids),
    "gru": Case(lambda p: Recurrent(nn.GRU, p), ids),
    "vit": Case(
        from_transformers(
            "vit", "ImageClassification", **SIZES, intermediate_size=64, image_size=16, patch_size=4
        ),
        images("pixel_values"),
    ),
    "bert": Case(from_transformers("bert", "SequenceClassification", **TEXT), padded_ids),
    "llama": Case(from_transformers("llama", "CausalLM", **DECODER), ids, (LENGTH,)),
    "qwen3": Case(from_transformers("qwen3", "CausalLM", **DECODER), padded_ids, (LENGTH,)),
}


def shufflenet(_: float) -> Any:
    from torchvision.models import shufflenet_v2_x0_5

    return shufflenet_v2_x0_5(num_classes=CLASSES)


def swin(p: float) -> Any:
    from torchvision.models import SwinTransformer

    sizes = {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4], "window_size": [7, 7]}
    return SwinTransformer([4, 4], **sizes, stochastic_depth_prob=p, num_classes=CLASSES)


def from_timm(name: str) -> Callable[[float], nn.Module]:
    def build(_: float) -> Any:
        import timm

        return timm.create_model(name, num_classes=CLASSES)

    return build


DEBERTA = {
    **TEXT,
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "pooler_hidden_size": 32,
}

# Whole models of torchvision, timm and transformers, which take too long for every test run.
PUBLISHED = {
    "resnet10": Case(resnet10, images(size=64)),
    "shufflenet": Case(shufflenet, images(size=64)),
    "swin": Case(swin, images(size=64)),
    "efficientnet": Case(from_timm("tf_efficientnet_b0"), images(size=64), lr=0.001),
    "mobilevit": Case(from_timm("mobilevit_xxs"), images(size=64)),
    "deberta": Case(
        from_transformers("deberta-v2", "SequenceClassification", **DEBERTA), padded_ids
    ),
}
