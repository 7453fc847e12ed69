"""Paged VAEs beside stock's, in ways that no node offers. It runs in a lab (lab.py)."""

import contextlib
import copy
import functools
import gc
import importlib
import json
import runpy
import sys
import weakref
from pathlib import Path
from unittest import mock

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import safetensors.torch
import torch

from paged_quant import quant
from paged_quant.harness import architectures, vaes
from paged_quant.harness.checkpoints import Parameter, random_weight
from paged_quant.nodes.host.blocks.rehearsal import rehearse
from paged_quant.nodes.host.load import declined, loading
from paged_quant.nodes.host.options import LIMITS, LoadOptions
from paged_quant.quant.kernels import frames as frame_kernels
from paged_quant.quant.kernels.card import Card
from paged_quant.quant.ops import frames
from paged_quant.runtime import Limits, downloads, live_models
from paged_quant.runtime.fusing.foresight import sources_of
from paged_quant.runtime.fusing.frames import convolution
from paged_quant.tests.host.support import error

runpy.run_path(str(Path(vaes.__file__).with_name("probe_nodes") / "narrow_vaes.py"))

CPU = torch.device("cpu")
FRAMES = {"flux": 1, "sdxl": 1, "wan21": 9, "ltx2": 17, "h3": 22}


@functools.cache
def described(family):
    found = architectures.describe(architectures.ARCHITECTURES[f"vae_{family}_tiny"])
    tensors = {
        key: random_weight(Parameter(key, role, tuple(shape)), 0, CPU)
        for key, (role, shape) in found["tensors"].items()
    }
    return tensors, found["metadata"]


def write(family, change=dict, metadata=None):
    tensors, own = described(family)
    path = Path(f"{family}-{len(list(Path().iterdir()))}.safetensors").resolve()
    safetensors.torch.save_file(change(tensors), path, metadata or own or None)
    return path


def ours(path):
    return loading.load_vae(path, LoadOptions())


def stock(path):
    state, metadata = comfy.utils.load_torch_file(str(path), return_metadata=True)
    return comfy.sd.VAE(sd=state, metadata=metadata)


def latent(family, width=64, batch=1):
    shape = vaes.latent_shape(f"vae_{family}", width, 64, FRAMES[family], batch)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def pair(family):
    path = write(family)
    return ours(path), stock(path), latent(family)


def streamed_is_resident(family):
    vae, z = ours(write(family)), latent(family)
    resident = vae.decode(z)
    held = vae.patcher.paged.stats()["resident_bytes"]
    vae.patcher.set_attachments(LIMITS, Limits(0))
    return [torch.equal(vae.decode(z), resident), held > 0, vae.patcher.paged.stats()["resident_bytes"] == 0]


def tiled(family):
    vae, reference, _ = pair(family)
    z, scale = latent(family, 128), vae.spacial_compression_decode()
    frames = [each.decode_tiled(z, 96 // scale, 96 // scale, 32 // scale) for each in (vae, reference)]
    pixels = frames[1].flatten(0, -4)
    latents = [each.encode_tiled(pixels, 96, 96, 32) for each in (vae, reference)]
    return [error(*frames), error(*latents)]


def fails_on(module, is_too_large):
    """As an allocation in a module that has no weights of ours."""

    def check(_module, inputs):
        if is_too_large(inputs[0]):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    module.register_forward_pre_hook(check)


def falls_back_to_tiles():
    """Only an untiled decode is given the whole width."""
    vae, reference, _ = pair("wan21")
    z, shapes = latent("wan21", 320)[:, :, :2, :2], {}
    for name, each in (("ours", vae), ("stock", reference)):
        tiles = shapes[name] = []
        # So large that the card's size, and not the estimate, limits the tiles.
        each.memory_used_decode = lambda shape, dtype: 1e15 if shape[-1] > 32 else 1e6
        fails_on(each.first_stage_model.decoder.head[0], lambda x: x.shape[-1] == 320)
        each.first_stage_model.conv2.register_forward_pre_hook(lambda _, x, t=tiles: t.append(x[0].shape))
    difference = error(vae.decode(z), reference.decode(z))
    return [difference, *(sorted(set(map(tuple, tiles))) for tiles in shapes.values())]


def repeated_step_draws_the_same_noise():
    def with_noise(tensors):
        extra = architectures.describe(lambda: vaes._described(cls(config=config)))["tensors"]
        new = {k: random_weight(Parameter(k, role, tuple(size)), 0, CPU) for k, (role, size) in extra.items()}
        return new | tensors

    cls = importlib.import_module("comfy.ldm.lightricks.vae.causal_video_autoencoder").VideoVAE
    config = json.loads(described("ltx2")[1]["config"])["vae"] | {"timestep_conditioning": True}
    vae, z = ours(write("ltx2", with_noise, {"config": json.dumps({"vae": config})})), latent("ltx2")
    torch.manual_seed(0)
    expected, other, failures = vae.decode(z), vae.decode(z), [True]
    fails_on(vae.first_stage_model.decoder.conv_norm_out, lambda _: failures and failures.pop())
    torch.manual_seed(0)
    return [torch.equal(vae.decode(z), expected), not failures, not torch.equal(other, expected)]


@contextlib.contextmanager
def calls_of(function, name):
    """One argument of each call, seen by a profile hook so that nothing is replaced."""
    seen = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is function.__code__:
            seen.append(frame.f_locals[name])

    sys.setprofile(note)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def room_asked_of_the_host():
    """What it adds to its reserve, for each VAE, and for a pack that asks with our VAE's estimate."""
    vae, reference, z = pair("flux")
    with calls_of(comfy.model_management.load_models_gpu, "memory_required") as asked:
        for each in (vae, reference):
            each.decode(z)
        vae.prepare_decode(z.shape)
    return [size + 0 for size in asked]


def batches(estimate):
    vae, sizes = ours(write("flux")), []
    vae.memory_used_decode = lambda shape, dtype: estimate
    vae.first_stage_model.decoder.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    vae.decode(latent("flux", 16, batch=5))
    return sizes


def chunks_of_ltx():
    vae = ours(write("ltx2"))
    with calls_of(type(vae.first_stage_model.decoder).run_up, "max_chunk_size") as sizes:
        vae.decode(latent("ltx2"))
    return sorted(set(sizes))


def downloaded_beside(family):
    vae, z = ours(write(family)), latent(family)
    expected = vae.decode(z).movedim(-1, 1)
    buffer = torch.full_like(expected, torch.nan)
    with downloads.filling(buffer) as target, calls_of(downloads._Queue.add, "part") as parts:
        result = downloads.plainly(vae.first_stage_model.decode(z, output_buffer=target))
    return [torch.equal(vae.process_output(buffer), expected), result is buffer, len(parts) > 0]


def make_circular(vae):
    for module in vae.first_stage_model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    return vae


def copy_the_model(vae):
    twin = copy.copy(vae)
    twin.first_stage_model = make_circular(copy.deepcopy(vae)).first_stage_model
    twin.patcher = comfy.model_patcher.ModelPatcher(twin.first_stage_model, CPU, CPU)
    return twin


def patch_a_clone(vae):
    twin, key = copy.copy(vae), "decoder.conv_out.weight"
    twin.patcher = vae.patcher.clone()
    twin.patcher.add_patches({key: (described("flux")[0][key].flip(0),)}, 1.0, 0.0)
    return twin


def wrap_in_its_own_patcher(vae):
    vae.patcher = comfy.model_patcher.ModelPatcher(vae.first_stage_model, CPU, CPU)
    return make_circular(vae)


def write_to_a_weight(vae):
    vae.first_stage_model.decoder.conv_out.weight.data.mul_(0.5)
    return vae


def cast_whole(vae):
    vae.decode(latent("flux"))
    vae.first_stage_model.to(torch.float64)
    vae.vae_dtype = next(vae.first_stage_model.parameters()).dtype
    assert vae.vae_dtype == torch.float64
    return make_circular(vae)


def rebuild_from_its_tensors(vae):
    return make_circular(comfy.sd.VAE(sd=vae.get_sd()))


def deep_copy(vae):
    return make_circular(copy.deepcopy(vae))


def as_a_pack_does(action):
    """The errors of the changed VAE and of the original afterwards, and how much the change matters."""
    vae, reference, z = pair("flux")
    before = reference.decode(z)
    changed = [globals()[action](each).decode(z) for each in (vae, reference)]
    return [error(*changed), error(vae.decode(z), reference.decode(z)), error(changed[1], before)]


def copied_after_use(family):
    """The copy must not run the original's methods, so the original is spoiled."""
    vae, z = ours(write(family)), latent(family)
    expected, twin = vae.decode(z), copy.deepcopy(vae)
    for weight in vae.first_stage_model.parameters():
        weight.data.zero_()
    return [error(twin.decode(z), expected), hasattr(twin.patcher, "paged")]


def decoder_called_directly():
    vae, reference, z = pair("flux")
    return error(vae.first_stage_model.decoder(z), reference.first_stage_model.decoder(z))


def saved(family, format):
    """As VAESave does it. The error of stock on the saved file, and the layers that it has packed."""

    def pack(tensors):
        result = dict(tensors)
        for key, value in tensors.items():
            if format and value.ndim == 2 and value.shape[1] % 256 == 0:
                del result[key]
                packed = quant.plan_quantize(format, CPU, "auto")(value)
                result |= packed.state_dict(key.removesuffix("weight"))
        return result

    vae, z = loading.load_vae(write(family, pack), LoadOptions("exact")), latent(family)
    expected, state = vae.decode(z), vae.get_sd()
    comfy.utils.save_torch_file(state, "saved.safetensors", described(family)[1] or None)
    markers = [key for key in state if key.endswith("comfy_quant")]
    return [error(stock("saved.safetensors").decode(z), expected), len(markers)]


def beside_the_hosts_pager():
    """It then makes each Linear without a weight."""
    path, z = write("h3"), latent("h3")
    expected = ours(path).decode(z)
    comfy.memory_management.aimdo_enabled = True
    try:
        vae = ours(path)
    finally:
        comfy.memory_management.aimdo_enabled = False
    return torch.equal(vae.decode(z), expected)


def bytes_read_while_loading():
    path = write("flux")
    with calls_of(quant.MappedFile._array, "size") as sizes:
        ours(path)
    return [sum(sizes), path.stat().st_size]


def refusal(work):
    try:
        work()
    except quant.CheckpointError as problem:
        return str(problem)
    return None


def lacking(prefix):
    path = write("flux", lambda tensors: {k: v for k, v in tensors.items() if not k.startswith(prefix)})
    return refusal(lambda: ours(path))


def misshapen(key):
    return refusal(lambda: ours(write("flux", lambda tensors: tensors | {key: tensors[key][:3].clone()})))


def without_an_encoder():
    keep = ("decoder.", "post_quant_conv.")
    whole, z = ours(write("sdxl")), latent("sdxl")
    vae = ours(write("sdxl", lambda tensors: {k: v for k, v in tensors.items() if k.startswith(keep)}))
    return [torch.equal(vae.decode(z), whole.decode(z)), refusal(lambda: vae.encode(whole.decode(z)))]


def not_a_vae():
    return refusal(lambda: ours(write("flux", lambda _: {"a.lora_up.weight": torch.ones(2, 2)})))


def tiny_autoencoder():
    model = importlib.import_module("comfy.taesd.taesd").TAESD(latent_channels=16)
    values = {
        k: torch.randn_like(v) / max(1, v[0].numel() if v.ndim else 1) for k, v in model.state_dict().items()
    }
    path, z = write("flux", lambda _: values), latent("flux")
    vae = ours(path)
    reasons = [entry["reason"] for entry in declined.entries() if entry["name"] == path.name]
    return [torch.equal(vae.decode(z), stock(path).decode(z)), hasattr(vae.patcher, "paged"), reasons]


def is_freed(family):
    vae = ours(write(family))
    vae.decode(latent(family))
    model, number = weakref.ref(vae.first_stage_model), vae.patcher.paged.id
    del vae
    gc.collect()
    return model() is None and number not in [each.id for each in live_models()]


def rehearsed(family):
    """How many passes a decode of another size has, how many the rehearsal missed, and the blocks' report."""
    vae, card, foreseen, used = ours(write(family)), Card(CPU, 89), set(), set()
    noise = torch.get_rng_state()
    rehearse(vae, lambda steps, given: foreseen.update(sources_of(steps, given, card, False)))
    assert torch.equal(torch.get_rng_state(), noise) and not vae.patcher.paged.stats()["steps"]
    write_frames = frames.write

    def noting(own, out, *window):
        used.add(frame_kernels.kind_of(own, out).source())
        write_frames(own, out, *window)

    with mock.patch.object(frames, "write", noting):
        vae.decode(latent(family, width=96))
    return len(used), len(used - foreseen), vae.patcher.paged.block_report


def work_of_a_rehearsal(family, by_parts):
    """The products and norms that really ran. `by_parts` calls the decoder as CogVideoX's VAE does."""
    vae = ours(write(family))
    model = vae.first_stage_model
    if by_parts:
        model.__class__ = type("ByParts", (type(model),), {"decode": lambda own, z: own.decoder.forward(z)})
    with torch.profiler.profile() as profile:
        rehearse(vae, lambda *_: None)
    assert not any(part._forward_pre_hooks for part in model.modules())
    heavy = "mkldnn_convolution", "slow_conv", "attention_for_cpu", "native_group_norm"
    return sorted({each.name for each in profile.events() if any(part in each.name for part in heavy)})


def convolutions_after_an_interrupt():
    vae, done, run = ours(write("ltx2")), [], convolution.Convolution.run
    z = latent("ltx2")
    before = vae.decode(z)

    def interrupting(step, own):
        run(step, own)
        done.append(comfy.model_management.interrupt_current_processing())

    interrupt = comfy.model_management.InterruptProcessingException
    with mock.patch.object(convolution.Convolution, "run", interrupting), contextlib.suppress(interrupt):
        vae.decode(z)
    comfy.model_management.interrupt_current_processing(False)
    return len(done) - 1, torch.equal(vae.decode(z), before)


def strips_beside_stock(family):
    vae, theirs, z = pair(family)
    with mock.patch.object(convolution, "STRIP_BYTES", 100_000):
        decoded = vae.decode(z)
        pixels = decoded.flatten(0, -4)
        return error(decoded, theirs.decode(z)), error(vae.encode(pixels), theirs.encode(pixels))
