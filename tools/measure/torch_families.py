"""Lockstep's model families in PyTorch, written for speed, with Lockstep's tensor names."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from runs import Settings
from torch_job import Model, matches, mean_loss

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "gelu_pytorch_tanh": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class CausalAttention(nn.Module):
    """On [samples, heads, positions, width]. Keys and values may have fewer heads than queries.

    `is_plain` makes it two batched products around a softmax. In bf16 on a processor without AMX,
    those are several times as fast as PyTorch's fused kernel.
    """

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout, self.is_plain = dropout, False

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.is_plain:
            return nn.functional.scaled_dot_product_attention(
                q, k, v, dropout_p=self.dropout, is_causal=True, enable_gqa=q.shape != k.shape
            )
        length, width = q.shape[2:]
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        scores = torch.bmm(q.reshape(len(k), -1, width), k.mT).unflatten(1, (-1, length))
        positions = torch.arange(length, device=q.device)
        scores = torch.where(positions <= positions[:, None], scores * width**-0.5, -math.inf)
        weights = nn.functional.dropout(scores.softmax(-1), self.dropout)
        return torch.bmm(weights.flatten(1, 2), v).view(q.shape)


class Gpt2Block(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        inner = config.get("n_inner", 4 * width)
        self.heads, self.attend = config["n_head"], CausalAttention(config["attn_pdrop"])
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, inner), "c_proj": nn.Linear(inner, width)}
        )
        self.activation = ACTIVATIONS[config["activation_function"]]()
        self.dropout = nn.Dropout(config["resid_pdrop"])

    def forward(self, x: Tensor) -> Tensor:
        packed = self.attn.c_attn(self.ln_1(x))
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in packed.chunk(3, 2))
        x = x + self.dropout(self.attn.c_proj(self.attend(q, k, v).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp.c_proj(self.activation(self.mlp.c_fc(self.ln_2(x)))))


class Gpt2(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        width, depth = config["n_embd"], config["n_layer"]
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(config["vocab_size"], width),
                "wpe": nn.Embedding(config["n_positions"], width),
                "drop": nn.Dropout(config["embd_pdrop"]),
                "h": nn.Sequential(*(Gpt2Block(config) for _ in range(depth))),
                "ln_f": nn.LayerNorm(width, config["layer_norm_epsilon"]),
            }
        )
        self.lm_head = nn.Linear(width, config["vocab_size"], bias=False)
        if config["tie_word_embeddings"]:
            self.lm_head.weight = self.transformer.wte.weight
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                branches = 2 * depth if name.endswith("c_proj.weight") else 1
                nn.init.normal_(parameter, std=config["initializer_range"] / math.sqrt(branches))
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, ids: Tensor) -> Tensor:
        body = self.transformer
        x = body.drop(body.wte(ids) + body.wpe.weight[: ids.shape[1]])
        return self.lm_head(body.ln_f(body.h(x)))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class LlamaBlock(nn.Module):
    def __init__(self, config: Settings, head_width: int) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        heads = config["num_attention_heads"]
        queries, keys = (
            head_width * heads,
            head_width * (config.get("num_key_value_heads") or heads),
        )

        def linears(bias: bool, **sizes: tuple[int, int]) -> nn.Module:
            return nn.ModuleDict({f"{n}_proj": nn.Linear(*s, bias) for n, s in sizes.items()})

        self.head_width, self.attend = head_width, CausalAttention(config["attention_dropout"])
        self.input_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.self_attn = linears(
            config["attention_bias"],
            q=(width, queries),
            k=(width, keys),
            v=(width, keys),
            o=(queries, width),
        )
        self.post_attention_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.mlp = linears(
            config["mlp_bias"], gate=(width, inner), up=(width, inner), down=(inner, width)
        )
        self.activation = ACTIVATIONS[config["hidden_act"]]()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        attention, mlp, normed = self.self_attn, self.mlp, self.input_layernorm(x)
        q, k, v = (
            linear(normed).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        attended = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)
        x = x + attention.o_proj(attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + mlp.down_proj(self.activation(mlp.gate_proj(normed)) * mlp.up_proj(normed))


class Llama(nn.Module):
    def __init__(self, config: Settings, length: int) -> None:
        super().__init__()
        width, tokens = config["hidden_size"], config["vocab_size"]
        head_width = config.get("head_dim", width // config["num_attention_heads"])
        blocks = (LlamaBlock(config, head_width) for _ in range(config["num_hidden_layers"]))
        self.model = nn.ModuleDict(
            {
                "embed_tokens": nn.Embedding(tokens, width, config.get("pad_token_id")),
                "layers": nn.ModuleList(blocks),
                "norm": nn.RMSNorm(width, config["rms_norm_eps"]),
            }
        )
        self.lm_head = nn.Linear(width, tokens, bias=False)
        if config["tie_word_embeddings"]:
            self.lm_head.weight = self.model.embed_tokens.weight
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=config["initializer_range"])
        rates = config["rope_theta"] ** -(torch.arange(0, head_width, 2) / head_width)
        angles = torch.outer(torch.arange(length), rates)
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)

    def run_blocks(self, ids: Tensor) -> Tensor:
        x = self.model.embed_tokens(ids)
        for block in self.model.layers:
            x = block(x, self.cos, self.sin)
        return x

    def run_head(self, x: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(x))

    def forward(self, ids: Tensor) -> Tensor:
        return self.run_head(self.run_blocks(ids))


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3, 1), nn.BatchNorm2d(width)
        self.downsample = shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return branch.add_(self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, width, 1, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = convolution(width, 4 * width, 1, 1), nn.BatchNorm2d(4 * width)
        self.downsample = shortcut(inputs, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(branch)).add_(self.downsample(x)).relu_()


class ResNet(nn.Sequential):
    def __init__(self, config: Settings, channels: int) -> None:
        super().__init__()
        width = config["width"]
        self.conv1, self.bn1 = convolution(channels, width, 7, 2), nn.BatchNorm2d(width)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        block, expansion = (Bottleneck, 4) if config["depth"] == 50 else (BasicBlock, 1)
        inputs = width
        for stage, count in enumerate((2, 2, 2, 2) if config["depth"] == 18 else (3, 4, 6, 3)):
            blocks = nn.Sequential()
            for stride in [2 if stage else 1] + [1] * (count - 1):
                blocks.append(block(inputs, width << stage, stride))
                inputs = expansion * width << stage
            self.add_module(f"layer{stage + 1}", blocks)
        self.avgpool, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.fc = nn.Linear(inputs, config.get("num_classes", 1000))


def build_model(spec: Settings, example: Tensor) -> nn.Module:
    """The `model` of a run folder's job.yaml, for inputs like `example`."""
    model: nn.Module
    match spec:
        case {"layers": _}:
            model = Model(spec, example)
            model.make_relus_in_place()
            return model
        case {"type": "gpt2"}:
            model = Gpt2(spec["config"])
        case {"type": "llama"}:
            model = Llama(spec["config"], example.shape[1])
        case {"type": "resnet"}:
            model = ResNet(spec["config"], example.shape[1])
        case _:
            raise ValueError("model: PyTorch's side has only layers, gpt2, llama and resnet")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not matches(name, spec.get("freeze", [])))
    return model


def load_weights(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """From Lockstep's file, where GPT-2's linear layers are [in, out] and a tied head is absent."""
    if isinstance(model, Gpt2):
        tensors = {name: t.t() if ".c_" in name else t for name, t in tensors.items()}
        tensors.setdefault("lm_head.weight", tensors["transformer.wte.weight"])
    if isinstance(model, Llama):
        tensors = {"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors
    model.load_state_dict(tensors)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The reverse of `load_weights`."""
    tensors = dict(model.named_parameters()) | {
        name: tensor for name, tensor in model.state_dict().items() if ".running_" in name
    }
    if isinstance(model, Gpt2):
        tensors = {name: t.t() if ".c_" in name else t for name, t in tensors.items()}
    return {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}


class WithLoss(nn.Module):
    """A model and its loss as one module, so that the compiler sees both."""

    def __init__(self, model: nn.Module, spec: Settings) -> None:
        super().__init__()
        self.model, self.spec = model, spec

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return mean_loss(self.spec, self.model(x), targets)
