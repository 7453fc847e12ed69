"""Blocks that do things at random. Their choices depend on a seed and on shapes alone."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch.nn import functional

from paged_quant.tests.fusing.support import attention

ITEMS, TOKENS, WIDTH, HEAD = 2, 12, 256, 64
SIZES = [(WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 3 * WIDTH)]


class GaveUp(Exception):
    pass


class Held(NamedTuple):
    """A tensor [items, tokens, columns]. Two that may share memory have the same `home`."""

    tensor: torch.Tensor
    home: object


def inputs(seed, device):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    wide = normal(ITEMS, TOKENS + 4, 2 * WIDTH)
    return {
        "x": normal(ITEMS, TOKENS, WIDTH),
        "transposed": normal(ITEMS, WIDTH, TOKENS).transpose(1, 2),
        "wide": wide,
        "part": wide[:, 2:-2, WIDTH // 2 : -WIDTH // 2],
        "table": normal(ITEMS, 6, 3 * WIDTH),
        "weight": torch.nn.Parameter(normal(3 * WIDTH), requires_grad=False),
        "rope": normal(1, 4 * TOKENS, 1, HEAD // 2, 2, 2),
        "rows": torch.randint(-6, 6, (4 * TOKENS,), generator=generator).to(device),
        "number": 0.6 + seed / 10,
    }


class Block:
    def __init__(self, seed, layers, rope):
        self._seed, self._layers, self._rope = seed, layers, rope
        #: What it has read, and the tensors that it keeps from one call to the next.
        self.seen, self.kept = [], []

    def __call__(self, given):
        draw = self._draw = random.Random(self._seed)
        self._given = given
        self._pool = [
            Held(given[name], "wide" if name == "part" else name)
            for name in ("wide", "part", "transposed", "x")
        ]
        self._pool[:0] = [Held(each.clone(), object()) for each in self.kept[-1:]]
        computing = (
            [self._layer] * 3
            + [self._arithmetic] * 3
            + [self._modulate, self._by_spans, self._norm, self._attend]
        )
        moving = [self._view, self._join, self._write, self._write]
        awkward = [self._read, self._keep, self._in_a_thread, self._fail, self._write_to_a_table]
        actions = computing + moving * draw.randrange(3) + draw.sample(awkward, draw.randrange(3))
        try:
            for _ in range(draw.randrange(4, 28)):
                result = draw.choice(actions)()
                if result is not None:
                    self._pool.append(result if isinstance(result, Held) else Held(result, object()))
                # Only what nothing holds can be fused away.
                if len(self._pool) > 2 and draw.random() < 0.8:
                    del self._pool[draw.randrange(len(self._pool) - 1)]
            return [each.tensor for each in self._pool[-draw.randrange(1, 4) :]]
        finally:
            self._pool = self._given = None

    def _any(self):
        return self._pool[-1] if self._draw.random() < 0.6 else self._draw.choice(self._pool)

    def _beside(self, x, apart_from=None):
        """Something that broadcasts to x."""
        (items, tokens, columns), draw, table = x.shape, self._draw, self._given["table"]
        alike = [
            each.tensor for each in self._pool if each.tensor.shape == x.shape and each.home != apart_from
        ]
        if alike and draw.random() < 0.5:
            return draw.choice(alike)
        row = draw.randrange(6)
        return draw.choice(
            [
                lambda: table[:items, row : row + 1, :columns],
                lambda: 1 + table[:1, row, None, -columns:],
                lambda: self._given["weight"][:columns],
                lambda: table[0, :, :columns][self._given["rows"][:tokens]],
                lambda: table[:items, :2, :columns].repeat_interleave(2 * TOKENS, dim=1)[:, -tokens:],
                lambda: x.square().mean(-1, keepdim=True).add(1).rsqrt(),
                lambda: x[..., 3:4].tanh(),
                lambda: torch.ones_like(x) / 2 + x.new_zeros(columns),
                lambda: torch.full((1, 1, 1), self._given["number"], device=x.device),
            ]
        )()

    def _layer(self):
        x = self._any().tensor
        fitting = [layer for layer in self._layers if layer.in_features == x.shape[2]]
        return (
            self._draw.choice(fitting)(x)
            if fitting
            else self._layers[0](x[..., :WIDTH].repeat(1, 1, 4)[..., :WIDTH])
        )

    def _arithmetic(self):
        x, number = self._any().tensor, self._given["number"]
        return self._draw.choice(
            [
                lambda: x + self._beside(x),
                lambda: self._beside(x) * x,
                lambda: torch.sub(x, self._beside(x), alpha=number),
                lambda: torch.addcmul(x, self._beside(x), self._beside(x)),
                lambda: torch.lerp(x, self._beside(x).expand_as(x), number),
                lambda: number - x / 4,
                lambda: functional.silu(x),
                lambda: functional.gelu(x, approximate=self._draw.choice(["none", "tanh"])),
                lambda: 4 * x.tanh() * torch.sigmoid(x),
                lambda: x.clamp(-number, 2),
                lambda: torch.where(self._beside(x) > 5, 1.0, x),
                lambda: x.double().sin().float(),
            ]
        )()

    def _norm(self):
        x = self._any().tensor
        weight = self._draw.choice([None, self._given["weight"][: x.shape[2]]])
        norm = self._draw.choice([functional.layer_norm, functional.rms_norm])
        return norm(x, x.shape[2:], weight, eps=self._given["number"] / 100)

    def _modulate(self):
        x = self._norm()
        return torch.addcmul(self._beside(x), x, 1 + self._beside(x))

    def _by_spans(self):
        """The first tokens are modulated and added to in another way than the rest."""
        x, draw = self._any().tensor[..., :WIDTH], self._draw
        if x.shape[1] < 2 or x.shape[2] < WIDTH:
            return None
        cut, table = draw.randrange(1, x.shape[1]), self._given["table"][: len(x), :, :WIDTH]
        rows = [draw.choice([table[:, row : row + 1], table[:1, row, None].tanh()]) for row in range(4)]
        y, x = functional.layer_norm(x, (WIDTH,)) * rows[0], x.clone() if draw.random() < 0.5 else x * 1
        y[:, :cut] = functional.layer_norm(x[:, :cut], (WIDTH,)) * rows[1]
        y = self._layers[3](functional.silu(self._layers[2](y)))
        x[:, :cut].addcmul_(y[:, :cut], rows[2])
        x[:, cut:].addcmul_(y[:, cut:], rows[3])
        return x

    def _attend(self):
        x, draw = self._any().tensor[..., :WIDTH], self._draw
        if x.shape[2] < WIDTH:
            return None
        parts = (
            self._layers[4](x).chunk(3, dim=2)
            if draw.random() < 0.5
            else (*(each(x) for each in self._layers[:2]), x)
        )
        q, k, v = (each.unflatten(2, (-1, HEAD)) for each in parts)
        if draw.random() < 0.3:
            k, v = (each[:, :, :2] for each in (k, v))
        if draw.random() < 0.3:
            self._pool.append(Held(parts[0], object()))
        if draw.random() < 0.7:
            q, k = (functional.rms_norm(each, (HEAD,), self._given["weight"][:HEAD], 1e-3) for each in (q, k))
        if self._rope and draw.random() < 0.7:
            q, k = (self._rope(each, self._given["rope"][:, : x.shape[1]] / 2) for each in (q, k))
        if draw.random() < 0.3:
            k, v = (torch.cat((each[:, :3] / 2, each), dim=1) for each in (k, v))
        k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], dim=2) for each in (k, v))
        return attention(q, k, v)

    def _view_of(self, x):
        (items, tokens, columns), draw = x.shape, self._draw
        cut = draw.randrange(tokens)
        return draw.choice(
            [
                lambda: x,
                lambda: x[:, cut:],
                lambda: x[:, : cut + 1],
                lambda: x[:, ::2],
                lambda: x[-1:],
                lambda: x.chunk(2, dim=2)[cut % 2] if columns >= WIDTH else x[...],
                lambda: x[..., 1 : 1 + WIDTH] if columns > WIDTH else x.detach(),
                lambda: x.transpose(1, 2).contiguous().transpose(1, 2),
                lambda: x.unflatten(2, (-1, HEAD)).transpose(1, 2).reshape(items, tokens, columns),
                lambda: x.contiguous(),
            ]
        )()

    def _view(self):
        x, home = self._any()
        return Held(self._view_of(x), home)

    def _join(self):
        x, axis = self._any().tensor, self._draw.choice([1, 2])
        others = [
            each.tensor
            for each in self._pool
            if each.tensor.shape[:: 3 - axis][:2] == x.shape[:: 3 - axis][:2]
        ]
        other = self._draw.choice(others)
        fits = x.shape[axis] + other.shape[axis] <= (4 * TOKENS, 3 * WIDTH)[axis - 1]
        return torch.cat((other, x), dim=axis) if fits else None

    def _write(self):
        x, home = self._any()
        target, draw = self._view_of(x), self._draw
        source, cut = self._beside(target, home), draw.randrange(x.shape[1])
        action = draw.randrange(7)
        if action == 0:
            x[:, cut:] *= self._beside(x[:, cut:], home)
        elif action == 1:
            x[:, cut:] = functional.silu(x[:, : x.shape[1] - cut])
        elif action == 2:
            target.copy_(source)
        elif action == 3:
            target.addcmul_(source, self._beside(target, home))
        elif action == 4:
            target.mul_(self._given["number"]).tanh_()
        elif action == 5:
            functional.silu(target, inplace=True)
        elif target.shape[2] == WIDTH:
            target += self._layers[1](functional.gelu(target)) * source

    def _write_to_a_table(self):
        self._given[self._draw.choice(["table", "weight"])][..., :WIDTH].mul_(0.9)

    def _read(self):
        x = self._any().tensor
        value = self._draw.choice(
            [
                lambda: x.abs().mean().item(),
                lambda: x[0, 0, :2].tolist()[1],
                lambda: float(x.cpu().numpy()[-1, -1, -1]),
                lambda: float(x.cumsum(1)[0, -1, 0]),
                lambda: x.data_ptr() and 1.0,
                lambda: float(x.is_contiguous()),
            ]
        )()
        self.seen.append(value)

    def _keep(self):
        self.kept.append(self._any().tensor)

    def _in_a_thread(self):
        # Another thread's use is seen only of a tensor that the block has touched since its last break.
        x, writes = self._any().tensor[:], self._draw.random() < 0.5

        @torch.inference_mode()
        def work():
            return x.mul_(0.5).clone() if writes else x + 1

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    def _fail(self):
        x = self._any().tensor
        if self._draw.random() < 0.3:
            self.kept.append(x)
            raise GaveUp
        try:
            return x + x[..., :3]
        except RuntimeError as error:
            self.seen.append(len(str(error)))
