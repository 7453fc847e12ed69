"""Convolutional blocks of the forms that decoders have, and seeded mixtures of their operations."""

import random

import torch
from torch.nn import functional

from paged_quant import quant, runtime
from paged_quant.runtime.fusing.frames.geometry import Geometry


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Conv:
    def __init__(self, channels, outputs, taps, stride=1, padding=None, border="zeros", bias=True, seed=0):
        self.weight = noise(outputs, channels, *taps, seed=seed).bfloat16().float()
        self.weight = (self.weight / self.weight[0].numel() ** 0.5).bfloat16()
        self.bias = noise(outputs, seed=seed + 1).bfloat16() if bias else None
        padding = tuple((each, each) for each in padding or [each // 2 for each in taps])
        self.geometry = Geometry(outputs, channels, taps, (stride,) * len(taps), padding, border, bias)
        self.layer = runtime.PagedLayer(
            f"conv{seed}", quant.PackedWeight.plain(self.weight), self.bias, "other"
        )

    def _operation(self, x, weight, bias):
        _, _, _, stride, padding, border, _ = self.geometry
        x = functional.pad(
            x, [each for pair in padding[::-1] for each in pair], border.replace("zeros", "constant")
        )
        return (functional.conv2d if x.ndim == 4 else functional.conv3d)(x, weight, bias, stride)

    def __call__(self, x):
        if x.dtype is torch.float64:  # the reference
            return self._operation(x, self.weight.to(x), None if self.bias is None else self.bias.to(x))
        return self.layer.convolve(self._operation, x, self.geometry)


class Block:
    def __init__(self):
        self.convs, self._vectors = [], {}

    def conv(self, *args, **kwargs):
        self.convs.append(Conv(*args, **kwargs, seed=2 * len(self.convs)))
        return self.convs[-1]

    def vector(self, like, seed=0):
        """For the channels. A first call makes it, which a recording need not see."""
        key = like.shape[1], like.dtype, seed
        if key not in self._vectors:
            self._vectors[key] = (
                (1 + noise(like.shape[1], seed=seed) / 4).bfloat16().to(like.device, like.dtype)
            )
        return self._vectors[key]

    def group_norm(self, x, groups=4):
        return functional.group_norm(x, groups, self.vector(x), self.vector(x, 1), 1e-6)

    def rms_norm(self, x):
        gamma = self.vector(x).view(-1, *[1] * (x.ndim - 2))
        return functional.normalize(x, dim=1) * x.shape[1] ** 0.5 * gamma + 0

    def pixel_norm(self, x):
        return x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-8)


class Picture(Block):
    shape = 2, 4, 13, 19

    def __init__(self, width=32):
        super().__init__()
        sizes = (4, width), (width, width), (width, width), (width, 2 * width), (2 * width, 3)
        self.first, self.inner, self.outer, self.up, self.last = (self.conv(*each, (3, 3)) for each in sizes)

    def __call__(self, x):
        x = self.first(x)
        h = self.inner(functional.silu(self.group_norm(x), inplace=True))
        h = functional.dropout(functional.silu(self.group_norm(h)), 0.1, False, True)
        x = self.up(functional.interpolate(x + self.outer(h), scale_factor=(2.0, 2.0), mode="nearest"))
        return [self.last(functional.silu(self.group_norm(x))).contiguous()]


class Clip(Block):
    """It takes two frames at a time, and keeps each convolution's last inputs for the next two."""

    shape = 1, 16, 6, 9, 14

    def __init__(self, width=96):
        super().__init__()
        self.first, self.inner, self.outer = (
            self.conv(each, width, (3, 3, 3), padding=(0, 1, 1)) for each in (16, width, width)
        )
        self.caches = {}

    def causal(self, conv, x):
        before = self.caches[conv] if conv in self.caches else x[:, :, :1].repeat(1, 1, 2, 1, 1)
        self.caches[conv] = x[:, :, -2:]
        return conv(torch.cat([before, x], dim=2))

    def __call__(self, clip):
        results = []
        for x in clip.split(2, dim=2):
            x = self.causal(self.first, x)
            h = self.causal(self.inner, functional.silu(self.rms_norm(x)))
            h = self.causal(self.outer, functional.silu(self.pixel_norm(h)))
            h[:, :, :1].add_(x[:, :, :1])
            h[:, :, 1:].add_(x[:, :, 1:])
            results.append(h)
        return [*results, *self.caches.values()]


class Carried(Block):
    """It pads each chunk by itself, and keeps copies of the last padded frames for the next."""

    shape = 1, 16, 24, 5, 7

    def __init__(self):
        super().__init__()
        self.first = self.conv(16, 16, (1, 1, 1))
        for outputs in (*[16] * 7, 3):
            self.conv(16, outputs, (3, 3, 3), padding=(0, 0, 0))

    def __call__(self, clip):
        results, carried = [], {}
        for x in clip.split(8, dim=2):
            x = self.first(x)
            for conv in self.convs[1:]:
                x = functional.pad(x.tanh(), (1, 1, 1, 1, 0 if conv in carried else 2, 0), "replicate")
                x = torch.cat([carried.pop(conv), x], dim=2) if conv in carried else x
                carried[conv] = x[:, :, -2:].clone()
                x = conv(x)
            results.append(x)
        return [torch.cat(results, dim=2)]


class Wide(Block):
    """More channels than a pass takes: dealt out to finer pixels, and as they are."""

    shape = 1, 8, 3, 5

    def __init__(self):
        super().__init__()
        self.up, self.fine, self.coarse = (
            self.conv(*each, (3, 3)) for each in ((8, 8192), (2048, 8), (8192, 8))
        )

    def __call__(self, x):
        x = self.up(x)
        finer = x.unflatten(1, (2, 2, -1)).permute(0, 3, 4, 1, 5, 2).reshape(1, -1, 6, 10)
        return [self.fine(finer), self.coarse(functional.silu(x))]


class Mixture(Block):
    def __init__(self, seed):
        super().__init__()
        choose = self._choose = random.Random(seed)
        self._axes, self._channels = choose.choice((2, 3)), choose.choice((3, 8, 16))
        self._sizes = [choose.randint(3, 9) for _ in range(self._axes)]
        self.shape = choose.choice((1, 1, 2)), self._channels, *self._sizes
        makers = [getattr(self, name) for name in dir(self) if name.startswith("_make_")]
        self._stages = [
            (self._make_conv if choose.random() < 0.35 else choose.choice(makers))() for _ in range(9)
        ]
        self._stages.append(self._make_conv())

    def __call__(self, x):
        kept = [x]
        for stage in self._stages:
            x = stage(x, kept)
        return [x, *kept]

    def _make_conv(self):
        choose = self._choose
        outputs, taps = (
            choose.choice((5, 8, 16, 24, 64)),
            tuple(choose.choice((1, 3, 3)) for _ in self._sizes),
        )
        stride = 2 if min(self._sizes) > 5 and choose.random() < 0.3 else 1
        border = choose.choice(("zeros", "zeros", "replicate", "reflect", "circular"))
        conv = self.conv(self._channels, outputs, taps, stride, border=border, bias=choose.random() < 0.8)
        self._channels, self._sizes = outputs, conv.geometry.sizes_for(self._sizes)
        return lambda x, kept: conv(x)

    def _make_norm(self):
        groups = 1 if self._channels % 4 else 4
        norm = self._choose.choice((self.rms_norm, self.pixel_norm, lambda x: self.group_norm(x, groups)))
        return lambda x, kept: functional.silu(norm(x))

    def _make_residual(self):
        conv = self.conv(self._channels, self._channels, (3,) * self._axes)
        in_place = self._choose.random() < 0.5
        return lambda x, kept: conv(x.tanh()).add_(x) if in_place else x + conv(x * 0.7)

    def _make_upsampling(self):
        factors = [self._choose.choice((1.0, 2.0, 3.0)) if size < 8 else 1.0 for size in self._sizes]
        self._sizes = [int(size * factor) for size, factor in zip(self._sizes, factors, strict=True)]
        return lambda x, kept: functional.interpolate(x, scale_factor=factors, mode="nearest-exact")

    def _make_shuffle(self):
        if self._channels % 2:
            return self._make_conv()
        axis = 2 + self._choose.randrange(self._axes)
        self._channels //= 2
        self._sizes[axis - 2] *= 2
        return lambda x, kept: x.unflatten(1, (-1, 2)).movedim(2, axis + 1).flatten(axis, axis + 1)

    def _make_padding(self):
        amounts = [self._choose.randrange(3) for _ in range(2 * self._axes)]
        mode, value = self._choose.choice(
            (("constant", 1.0), *((each, None) for each in ("constant", "replicate", "reflect", "circular")))
        )
        self._sizes = [size + sum(amounts[::-1][2 * axis :][:2]) for axis, size in enumerate(self._sizes)]
        return lambda x, kept: functional.pad(x, amounts, mode, value)

    def _make_join(self):
        axis = 1 + self._choose.randrange(self._axes + 1)
        if axis == 1:
            self._channels += 2
        else:
            self._sizes[axis - 2] += 2
        return lambda x, kept: torch.cat([x.narrow(axis, 0, 2).sigmoid(), x], dim=axis)

    def _make_zeros(self):
        self._sizes[0] += 1

        def pad(x, kept):
            zeros = torch.zeros((*x.shape[:2], 1, *x.shape[3:]), device=x.device, dtype=x.dtype)
            kept.append(zeros.add_(1) if len(kept) % 2 else x)
            return torch.cat([zeros, x], dim=2)

        return pad

    def _make_crop(self):
        axis = self._choose.randrange(self._axes)
        size = self._sizes[axis] = max(self._sizes[axis] - 1, 3)
        return lambda x, kept: x.narrow(axis + 2, x.shape[axis + 2] - size, size)

    def _make_keeping(self):
        def keep(x, kept):
            kept.append(x[:, :, -2:])
            return x

        return keep

    def _make_write(self):
        def write(x, kept):
            x[:, :, 1:] *= 0.5
            return x

        return write

    def _make_break(self):
        return lambda x, kept: x * (1 + 0 * float(x.flatten()[0]))

    def _make_reordering(self):
        return lambda x, kept: x.contiguous()
