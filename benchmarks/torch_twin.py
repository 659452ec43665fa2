"""The same ResNet with GP exits in PyTorch, on its best settings."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.workers import Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 10


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            plan = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        layers = [layer for each in plan for layer in (conv_norm(*each), nn.ReLU(inplace=True))]
        self.body = nn.Sequential(*layers[:-1])
        same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same else conv_norm(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class GaussianProcess(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.register_buffer("projection", 0.05 * torch.randn(inputs, 64))
        self.register_buffer("frequencies", torch.randn(64, 512))
        self.register_buffer("phases", 2 * math.pi * torch.rand(512))
        self.register_buffer("root", torch.randn(512, 512) / 512)
        self.norm, self.output = nn.LayerNorm(64), nn.Linear(512, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(DEVICE, enabled=False):
            z = self.norm(x.float() @ self.projection)
            phi = 0.5 * torch.cos(z @ self.frequencies + self.phases)
            if self.training:
                return self.output(phi)
            return self.output(phi) * (1 + 25 * (phi @ self.root).square().sum(1, True)).rsqrt()


class Exit(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.zeros(1))
        layers = nn.Linear(16 * channels, 128), nn.BatchNorm1d(128), GaussianProcess(128)
        self.head = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        window, share = x.shape[-1] // 4, self.mix.sigmoid()
        if window > 1:
            largest, mean = functional.max_pool2d(x, window), functional.avg_pool2d(x, window)
            x = share * largest + (1 - share) * mean
        return self.head(x.permute(0, 2, 3, 1).flatten(1))


class Network(nn.Module):
    def __init__(self, blocks: list[int], width: int, bottleneck: bool, exits: list[int]) -> None:
        super().__init__()
        self.stem, self.blocks, self.exits = (
            conv_norm(3, width, 3, 1),
            nn.ModuleList(),
            nn.ModuleDict(),
        )
        channels = width
        for stage, count in enumerate(blocks):
            for index in range(count):
                stride = 2 if stage and not index else 1
                self.blocks.append(Block(channels, width * 2**stage, stride, bottleneck))
                channels = self.blocks[-1].outputs
                if len(self.blocks) in exits:
                    self.exits[str(len(self.blocks))] = Exit(channels)
        self.head = GaussianProcess(channels)
        self.to(DEVICE, memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        x, logits = self.stem((pixels.permute(0, 3, 1, 2) - 120.0) / 64).relu_(), []
        for number, block in enumerate(self.blocks, 1):
            x = block(x)
            if str(number) in self.exits:
                logits.append(self.exits[str(number)](x))
        return torch.stack([*logits, self.head(x.mean((2, 3)))])


def at_its_fastest(network: nn.Module) -> Any:
    """On a GPU, compiled and replayed as CUDA graphs."""
    torch.backends.cudnn.benchmark = True
    return torch.compile(network, mode="reduce-overhead") if DEVICE == "cuda" else network


def _tuned(network: nn.Module, batch_size: int) -> Callable[[], Tensor]:
    pixels = torch.randint(0, 256, (batch_size, 32, 32, 3), dtype=torch.uint8, device=DEVICE)
    compiled = at_its_fastest(network)

    def forward() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return compiled(pixels)

    return forward


def _training_steps(network: Network, batch_size: int, steps: int) -> Callable[[], float]:
    forward = _tuned(network, batch_size)
    labels = torch.randint(0, CLASSES, (batch_size,), device=DEVICE).repeat(len(network.exits) + 1)
    optimiser = torch.optim.SGD(
        network.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True
    )

    def run() -> float:
        for _ in range(steps):
            optimiser.zero_grad()
            loss = functional.cross_entropy(forward().flatten(0, 1), labels)
            loss.backward()
            optimiser.step()
        return loss.item()

    return run


def _prediction(network: Network, batch_size: int) -> Callable[[], Tensor]:
    for pair in list(network.eval().modules()):
        if isinstance(pair, nn.Sequential) and isinstance(pair[0], nn.Conv2d):
            pair[0], pair[1] = fuse_conv_bn_eval(pair[0], pair[1]), nn.Identity()
    forward = _tuned(network.to(memory_format=torch.channels_last), batch_size)

    @torch.inference_mode()
    def run() -> Tensor:
        return (math.log(CLASSES) - forward()[:-1].logsumexp(-1)).sigmoid().mean(0).cpu()

    return run


def _job(call: Callable[[], object], network: Network) -> Job:
    facts = {
        "library": f"torch {torch.__version__} on {DEVICE}",
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }
    peak = torch.cuda.max_memory_allocated if DEVICE == "cuda" else float
    return Job({"run": call}, facts, lambda: peak() / 1e6)


def training(layout: dict[str, Any], batch_size: int, steps: int) -> Job:
    network = Network(**layout)
    return _job(_training_steps(network, batch_size, steps), network)


def predicting(layout: dict[str, Any], batch_size: int) -> Job:
    network = Network(**layout)
    return _job(_prediction(network, batch_size), network)
