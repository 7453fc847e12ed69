"""Stable Diffusion's VAE for the demo, under the names that its file has, and a picture to give it."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

PRETRAINED = "stabilityai/sd-vae-ft-mse"
FILE = "diffusion_pytorch_model.safetensors"

_LATENT_CHANNELS = 4
_WIDENING = (1, 2, 4, 4)


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(inputs), _conv(inputs, outputs)
        self.norm2, self.conv2 = _norm(outputs), _conv(outputs, outputs)
        self.conv_shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(functional.silu(self.norm1(x)))
        result: Tensor = self.conv_shortcut(x) + self.conv2(functional.silu(self.norm2(hidden)))
        return result


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.group_norm = _norm(width)
        self.query, self.key, self.value, self.proj_attn = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        rows = self.group_norm(x).flatten(2).mT
        mixed = functional.scaled_dot_product_attention(self.query(rows), self.key(rows), self.value(rows))
        result: Tensor = x + self.proj_attn(mixed).mT.reshape(x.shape)
        return result


class _Middle(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(_Residual(width, width) for _ in range(2))
        self.attentions = nn.ModuleList([_Attention(width)])

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.resnets[1](self.attentions[0](self.resnets[0](x)))
        return result


class _Resize(nn.Module):
    def __init__(self, width: int, halves: bool) -> None:
        super().__init__()
        self.halves = halves
        self.conv = nn.Conv2d(width, width, 3, stride=2) if halves else _conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (0, 1, 0, 1)) if self.halves else functional.interpolate(x, scale_factor=2)
        result: Tensor = self.conv(x)
        return result


class _Half(nn.Module):
    """The encoder or the decoder. Its parts are registered in the order in which they run."""

    def __init__(self, width: int, encodes: bool) -> None:
        super().__init__()
        widths = [width * factor for factor in (_WIDENING if encodes else reversed(_WIDENING))]
        way, depth = ("down", 2) if encodes else ("up", 3)
        levels = nn.Sequential()
        for index, (before, own) in enumerate(zip([widths[0], *widths], widths, strict=False)):
            level = nn.Sequential()
            level.resnets = nn.Sequential(*(_Residual(own if i else before, own) for i in range(depth)))
            if index < len(widths) - 1:
                level.add_module(f"{way}samplers", nn.Sequential(_Resize(own, halves=encodes)))
            levels.append(level)
        self.conv_in = _conv(3 if encodes else _LATENT_CHANNELS, widths[0])
        inner = [(f"{way}_blocks", levels), ("mid_block", _Middle(max(widths)))]
        for name, part in inner if encodes else reversed(inner):
            self.add_module(name, part)
        self.conv_norm_out, self.activation = _norm(widths[-1]), nn.SiLU()
        self.conv_out = _conv(widths[-1], 2 * _LATENT_CHANNELS if encodes else 3)

    def forward(self, x: Tensor) -> Tensor:
        for part in self.children():
            x = part(x)
        return x


class Autoencoder(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.encoder = _Half(width, encodes=True)
        self.quant_conv = nn.Conv2d(2 * _LATENT_CHANNELS, 2 * _LATENT_CHANNELS, 1)
        self.post_quant_conv = nn.Conv2d(_LATENT_CHANNELS, _LATENT_CHANNELS, 1)
        self.decoder = _Half(width, encodes=False)

    def forward(self, picture: Tensor) -> Tensor:
        """From values in [0, 1] to the latent's mean, and back."""
        mean = self.quant_conv(self.encoder(picture * 2 - 1))[:, :_LATENT_CHANNELS]
        result: Tensor = (self.decoder(self.post_quant_conv(mean)) + 1) / 2
        return result.clamp(0, 1)


def sunset(size: int) -> Tensor:
    """A sun over hills and rippled water: smooth parts, edges and fine detail, with no file to ship."""
    y, x = torch.meshgrid(torch.linspace(0, 1, size), torch.linspace(0, 1, size), indexing="ij")
    depth = (y - 0.6).clamp(min=0)
    # Water shows what lies as far above the horizon, displaced by its waves.
    height = 0.6 - (y - 0.6).abs()
    x = x + 0.08 * depth * torch.sin(110 * depth.sqrt() + 5 * torch.sin(4 * math.pi * x))

    def paint(under: Tensor, colour: tuple[float, float, float], cover: Tensor) -> Tensor:
        return under.lerp(torch.tensor(colour)[:, None, None].expand_as(under), cover.clamp(0, 1))

    scene = paint(torch.zeros(3, size, size), (0.13, 0.17, 0.42), torch.ones(size, size))
    scene = paint(scene, (0.98, 0.52, 0.28), (height / 0.6) ** 2)
    scene = paint(scene, (1.0, 0.93, 0.68), (0.11 - torch.hypot(x - 0.62, height - 0.4)) * size)
    for level, waves, colour in ((0.5, 7, (0.42, 0.22, 0.34)), (0.56, 11, (0.16, 0.11, 0.22))):
        ridge = level + 0.035 * torch.sin(waves * x + 1) + 0.008 * torch.sin(4.3 * waves * x)
        scene = paint(scene, colour, (height - ridge) * size)
    return paint(scene, (0.05, 0.12, 0.25), 0.3 * (depth > 0))[None]
