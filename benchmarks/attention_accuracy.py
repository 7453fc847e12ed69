"""The error of int8 attention against exact attention, and what `attention=auto` makes of it.

    python -m benchmarks.attention_accuracy [--picture FILE] [--speech FILE] [--save FILE]
    python -m benchmarks.attention_accuracy --load FILE

The first form runs facebook/dinov2-small and openai/whisper-small's encoder on the CPU, and needs the pack's
`demo` and `dev` extras and espeak-ng. The second needs no model: it takes the heads that `--save` kept.
With a GPU, the kernels are measured there, beside comfy-kitchen's. Without one, their twin is.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from paged_quant.quant.attention import Operands, plan_attention
from paged_quant.runtime.attention_check import Error, compare, errors_of, norms_of
from paged_quant.runtime.attention_sample import FIRST_CHECK, WATCH, Density, Strata, edges_of

#: q, k and v, each [items, tokens, heads, head].
Qkv = tuple[Tensor, ...]
#: Gives [items, tokens, heads * head].
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]

SAVED_BYTES = 25 * 10**6
SIDE = 896  # 4097 tokens, as many as a megapixel has in Flux
SPEECH = (
    "The ferry left the harbour at a quarter past six, with forty passengers and a crate of oranges. "
    "By noon the wind had turned, and the captain asked everyone to stay below. Nobody minded much. "
    "There was hot soup in the galley, a pack of cards with two queens missing, and an old woman who knew "
    "the name of every lighthouse on the coast. When the island came in sight, just before dusk, "
    "the children ran up on deck and counted the windows that were already lit."
)


def made_up_inputs() -> Iterator[tuple[str, Qkv]]:
    generator = torch.Generator().manual_seed(0)

    def normal(head: int = 128) -> list[Tensor]:
        return [torch.randn(1, 4096, 4, head, generator=generator) for _ in "qkv"]

    yield "Random, heads of 128", tuple(normal())
    yield "Random, heads of 64", tuple(normal(64))
    q, k, v = normal()
    offsets = torch.randn(3, 4, 128, generator=generator)
    yield "K with a mean of 30 deviations", (q, k + 30 * offsets[0], v)
    yield "Q with a mean of 3 deviations", (q + 3 * offsets[1], k, v)
    yield "V with a mean of 30 deviations", (q, k, v + 30 * offsets[2])
    few = torch.ones(128).index_fill_(0, torch.tensor([3, 40, 41, 100]), 50)
    yield "K in four channels, 50 times the rest", (q / few, k * few, v)
    yield "The same, and Q reads them", (q / 5, k * few, v)
    # Every query leans towards one key, which takes most of the weight and has next to no value.
    leaning, sink, silent = q + 1, k.clone(), v.clone()
    sink[:, 0], silent[:, 0] = 1, 0.01 * v[:, 0]
    yield "A sink", (leaning, sink, silent)
    some = q.clone()
    some[:, 2000:2008] += 1.5
    yield "A sink for eight rows alone", (some, sink, silent)
    silent = silent.clone()
    silent[:, 1] *= 100
    yield "A sink, and one value 100 times the rest", (leaning, sink, silent)
    yield "K and V beyond fp16's range", (q / 1e6, k * 1e6, v * 1e6)
    yield "Logits beyond fp16's range", (q * 300, k * 300, v)


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In f64 on a GPU. A CPU would take minutes for that, and f32 errs by a millionth."""
    dtype = torch.float64 if q.is_cuda else torch.float32
    by_head = zip(*(each.to(dtype).transpose(1, 2).split(1, dim=1) for each in (q, k, v)), strict=True)
    return torch.cat([scaled_dot_product_attention(*own)[:, 0] for own in by_head], dim=2)


def kernels_for(head: int, device: torch.device) -> dict[str, Kernel]:
    """The first is the one that the pack takes on this device."""
    plans = [plan_attention(head, torch.bfloat16, device, capability=card) for card in (None, (8, 9))]
    kernels: dict[str, Kernel] = {plan.kernel: plan for plan in plans}
    if device.type == "cuda":
        try:
            from comfy_kitchen import int8_attention
        except ImportError:
            return kernels
        kernels["comfy-kitchen"] = lambda *qkv: (
            int8_attention(*(each.transpose(1, 2) for each in qkv)).transpose(1, 2).flatten(2)
        )
    return kernels


def true_error(result: Tensor, expected: Tensor, heads: int) -> Error:
    return errors_of(norms_of(result[0].float(), expected[0].float().unflatten(1, (heads, -1)))[None])[0]


def sampled_error(qkv: Qkv, result: Tensor, density: Density = FIRST_CHECK) -> Error:
    strata = Strata(edges_of(result.shape[1], (), density), result.device)
    return errors_of(compare(Operands(*qkv), result[0], strata)[None])[0]


def percent(values: list[float]) -> str:
    shown = values if len(values) == 1 else [statistics.median(values), max(values)]
    return " / ".join(f"{100 * value:.2f}" for value in shown)


def table_row(label: str, calls: list[Qkv], device: torch.device, each_call: bool) -> str:
    errors: dict[str, list[Error]] = {}
    sampled, watched = [], []
    for number, call in enumerate(calls):
        q, k, v = (each.to(device, torch.bfloat16) for each in call)
        expected = exact(q, k, v)
        for place, (name, kernel) in enumerate(kernels_for(q.shape[3], device).items()):
            result = kernel(q, k, v)
            errors.setdefault(name, []).append(true_error(result, expected, q.shape[2]))
            if not place:
                sampled.append(sampled_error((q, k, v), result))
                watched.append(sampled_error((q, k, v), result, WATCH))
        if each_call:
            found = {name: own[-1] for name, own in errors.items()} | {
                "checked": sampled[-1],
                "watched": watched[-1],
            }
            cells = (f"{name} {', '.join(percent([each]) for each in e)}" for name, e in found.items())
            print(f"  {label}, {number}: {'; '.join(cells)}")
    passed = sum(error.is_small() for error in sampled)
    verdict = f"int8 in {passed} of {len(calls)}" if len(calls) > 1 else "int8" if passed else "exact"
    _, *worst = map(max, zip(*next(iter(errors.values())), strict=True))
    cells = (percent([error.layer for error in own]) for own in errors.values())
    return f"| {' | '.join((label, *cells, *(percent([each]) for each in worst), verdict))} |"


class Encoder:
    """A pretrained transformer with one input, whose attention can be exchanged."""

    def __init__(self, name: str, load: Callable[..., Any], value: Tensor) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(key := f"exchanged_in_{name}", self._attend)
        self.name, self._model, self._input = name, load(attn_implementation=key), value
        self._kernel: Kernel = exact
        #: Each layer's, from the exact run.
        self.calls: list[Qkv] = []

        def recorded(*qkv: Tensor) -> Tensor:
            self.calls.append(qkv)
            return exact(*qkv)

        self._expected = self._run(recorded)

    def _attend(self, _: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, scaling: float, **___: Any) -> Any:
        q = q * (scaling * q.shape[3] ** 0.5)  # Whisper has scaled it already
        result = self._kernel(*(each.transpose(1, 2) for each in (q, k, v)))
        return result.float().unflatten(2, (q.shape[1], -1)), None

    def _run(self, kernel: Kernel) -> Tensor:
        self._kernel = kernel
        output: Tensor = self._model(self._input).last_hidden_state
        return output

    def error(self, kernel: Kernel) -> float:
        """Of the model's output, with this kernel in every layer, on q, k and v in bf16."""
        output = self._run(lambda *qkv: kernel(*(each.bfloat16() for each in qkv)))
        return float((output - self._expected).norm() / self._expected.norm())


def dinov2(picture: Path | None, side: int = SIDE) -> Encoder:
    import matplotlib.cbook
    import numpy
    from PIL import Image
    from transformers import AutoModel

    with Image.open(picture or matplotlib.cbook.get_sample_data("grace_hopper.jpg")) as image:
        pixels = torch.tensor(numpy.array(image.convert("RGB").resize((side, side)))) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])

    def load(**options: Any) -> Any:
        return AutoModel.from_pretrained("facebook/dinov2-small", **options)

    return Encoder("dinov2-small", load, pixels.permute(2, 0, 1)[None])


def whisper(speech: Path | None) -> Encoder:
    import scipy.io.wavfile
    import scipy.signal
    from transformers import WhisperFeatureExtractor, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        if speech is None:
            speech = Path(folder) / "speech.wav"
            subprocess.run(["espeak-ng", "-s", "160", "-w", speech, SPEECH], check=True)
        rate, samples = scipy.io.wavfile.read(speech)
    sound = scipy.signal.resample_poly(samples.reshape(len(samples), -1).mean(1), 16000, rate)
    features = WhisperFeatureExtractor()(sound / abs(sound).max(), sampling_rate=16000, return_tensors="pt")

    def load(**options: Any) -> Any:
        return WhisperModel.from_pretrained("openai/whisper-small", **options).encoder

    return Encoder("whisper-small", load, features.input_features)


def save(real: dict[str, list[Qkv]], path: Path) -> None:
    """As many single heads as fit, at even steps through the layers and in turn through the heads."""
    tensors = {}
    for name, calls in real.items():
        _, tokens, heads, head = calls[0][0].shape
        count = SAVED_BYTES // len(real) // (3 * tokens * head * 2 + 512)
        for number in range(count):
            layer, own = (2 * number + 1) * len(calls) // (2 * count), number % heads
            chosen = torch.stack([each[:, :, own : own + 1] for each in calls[layer]])
            tensors[f"{name}/layer {layer:02}, head {own:02}"] = chosen.half().contiguous()
    safetensors.torch.save_file(tensors, path)


def load(path: Path) -> dict[str, list[Qkv]]:
    real: dict[str, list[Qkv]] = {}
    for key, qkv in sorted(safetensors.torch.load_file(path).items()):
        real.setdefault(key.partition("/")[0], []).append(qkv.unbind())
    return real


def end_to_end(encoder: Encoder) -> str:
    twin, verdicts = plan_attention(64, torch.bfloat16, "cpu"), []

    def auto(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = twin(q, k, v)
        verdicts.append(sampled_error((q, k, v), result).is_small())
        return result if verdicts[-1] else exact(q, k, v).bfloat16()

    errors = [encoder.error(kernel) for kernel in (lambda *qkv: exact(*qkv).bfloat16(), twin, auto)]
    cells = (encoder.name, *(percent([error]) for error in errors), f"{sum(verdicts)} of {len(verdicts)}")
    return f"| {' | '.join(cells)} |"


def heading(*columns: str) -> str:
    return f"\n| {' | '.join(columns)} |\n|" + "---|" * len(columns)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--picture", type=Path, help="instead of the photograph that matplotlib ships")
    parser.add_argument("--speech", type=Path, help="a WAV file, instead of what espeak-ng says")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep 25 MB of the real q, k and v")
    parser.add_argument("--load", type=Path, metavar="FILE", help="take those, and run no model")
    parser.add_argument(
        "--each", action="store_true", help="also print each call, with the check's estimates"
    )
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    encoders = [] if args.load else [dinov2(args.picture), whisper(args.speech)]
    real = load(args.load) if args.load else {encoder.name: encoder.calls for encoder in encoders}
    if args.save:
        save(real, args.save)
    print("Percent error against exact attention on the same bf16 inputs; of several calls, median / worst.")
    print(heading("Input", *kernels_for(128, device), "Our worst head", "Our worst row", "`auto`"))
    for name, calls in real.items():
        label = f"{name}, {len(calls)} {'heads' if args.load else 'layers'}"
        print(table_row(label, calls, device, args.each), flush=True)
    for label, call in made_up_inputs():
        print(table_row(label, [call], device, args.each), flush=True)
    if encoders:
        print("\nPercent error of the model's output against f32, on the twin.")
        print(heading("Model", "Exact in bf16", "Every layer int8", "`auto`", "Layers in int8"))
        for encoder in encoders:
            print(end_to_end(encoder), flush=True)


if __name__ == "__main__":
    main()
