"""Decodes photographs with a trained VAE in bf16, and gives each side's distance from f32."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import torch
from matplotlib import cbook
from PIL import Image, ImageOps

from paged_quant.cli.demo_vae import PRETRAINED
from paged_quant.harness.launcher import find_comfy

SIDES = "stock", "ours", "fast"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pictures", nargs="*", type=Path, help="instead of the photograph that matplotlib ships")
    add("--vae", type=Path, help=f"instead of downloading {PRETRAINED}")
    add("--size", type=int, default=512, help="in pixels (default: %(default)s)")
    add("--out", type=Path, default=Path("build/decoded.png"), help="all sides, and their errors times 32")
    return parser.parse_args()


def pretrained() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(PRETRAINED, "diffusion_pytorch_model.safetensors"))


@torch.inference_mode()
def measure(path: Path, pictures: list[Path], size: int) -> torch.Tensor:
    import comfy.sd
    import comfy.utils

    from paged_quant.nodes.host.load.loading import load_vae
    from paged_quant.nodes.host.options import LoadOptions
    from paged_quant.quant.ops import frames

    frames._gains = lambda _: True  # type: ignore[assignment]  # as on a GeForce card
    torch.backends.cudnn.allow_tf32 = False
    exact, stock = (
        comfy.sd.VAE(comfy.utils.load_torch_file(str(path)), dtype=each) for each in (torch.float32, None)
    )
    vaes = stock, load_vae(path, LoadOptions()), load_vae(path, LoadOptions(matmul="fast"))
    print(f"| dB from f32 | {' | '.join(SIDES)} |\n{'|---' * (1 + len(SIDES))}|")
    rows = []
    for picture in pictures:
        with Image.open(picture) as image:
            pixels = torch.from_numpy(np.array(ImageOps.fit(image.convert("RGB"), (size, size))))[None] / 255
        latent = exact.encode(pixels)
        right, results = exact.decode(latent)[0], [vae.decode(latent)[0] for vae in vaes]
        decibels = (f"{-10 * (each - right).square().mean().log10():.1f}" for each in results)
        print(f"| {picture.stem} | {' | '.join(decibels)} |", flush=True)
        rows.append(torch.cat([*results, *(0.5 + 32 * (each - right) for each in results)], dim=1))
    return torch.cat(rows)


def main() -> int:
    args, comfy_path = parse_arguments(), find_comfy()
    if comfy_path is None:
        sys.exit("Found no ComfyUI. Set COMFYUI_PATH, and run this with ComfyUI's Python.")
    sys.path.insert(0, str(comfy_path))
    sys.argv[1:] = ["--bf16-vae", *["--cpu"] * (not torch.cuda.is_available())]
    import comfy.options

    comfy.options.enable_args_parsing()
    pictures = args.pictures or [Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))]
    with tempfile.TemporaryDirectory() as folder:
        # The hub's own file has no suffix, by which the host tells formats apart.
        (path := Path(folder) / "vae.safetensors").symlink_to((args.vae or pretrained()).resolve())
        sheet = measure(path, pictures, args.size)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * sheet.clamp(0, 1)).round().byte().numpy()).save(args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
