"""The blueprints' models at small size, with the conditioning that reaches each one's own layers."""

import json
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import comfy.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sample
import comfy.sd
import torch
from comfy import supported_models
from comfy.ldm.ace import ace_step15
from comfy.ldm.anima import model as anima
from comfy.ldm.audio import dit as audio
from comfy.ldm.audio.embedders import NumberConditioner
from comfy.ldm.cogvideo import model as cogvideo
from comfy.ldm.ernie import model as ernie
from comfy.ldm.flux import model as flux
from comfy.ldm.hunyuan3dv2_1 import hunyuandit
from comfy.ldm.ideogram4 import model as ideogram
from comfy.ldm.lightricks import av_model
from comfy.ldm.lumina import model as lumina
from comfy.ldm.lumina.controlnet import ZImage_Control
from comfy.ldm.modules import sdpose
from comfy.ldm.modules.diffusionmodules import openaimodel
from comfy.ldm.qwen_image import model as qwen_image
from comfy.ldm.qwen_image.controlnet import QwenImageControlNetModel
from comfy.ldm.rt_detr import rtdetr_v4
from comfy.ldm.sam3 import detector, sam, tracker
from comfy.ldm.triposplat import model as triposplat
from comfy.ldm.wan import model as wan
from comfy.nested_tensor import NestedTensor
from comfy.taesd.taesd import TAESD
from comfy_extras.nodes_model_patch import ZImageFunControlnet

from paged_quant.harness.probe_nodes import narrow_models  # noqa: F401

from . import encoders
from .weights import CPU, in_floats, narrow, normal, prefixed, random_tensors

IN_CHECKPOINT = "model.diffusion_model."
_BUILD = {"dtype": torch.bfloat16, "device": "cpu", "operations": comfy.ops.manual_cast}

narrow(ace_step15.AceStepConditionGenerationModel, num_kv_heads=1, num_lyric_layers=1, fsq_dim=128)
narrow(anima.LLMAdapter, source_dim=64, target_dim=64, model_dim=64, num_layers=1, num_heads=1)
narrow(ernie.ErnieImageModel, hidden_size=256, num_attention_heads=2, num_layers=2, ffn_hidden_size=256)
narrow(
    rtdetr_v4.HybridEncoder, eval_spatial_size=(64, 64), dim_feedforward=64, expansion=0.25, depth_mult=0.4
)
narrow(rtdetr_v4.DFINETransformer, eval_spatial_size=(64, 64), dim_feedforward=64, num_layers=2)
narrow(rtdetr_v4.RTv4, num_queries=20)
rtdetr_v4.HGNetv2._STAGE_CFGS = [
    [first, 16, last, 1, *rest] for first, _, last, _, *rest in rtdetr_v4.HGNetv2._STAGE_CFGS
]
narrow(sam.ViTDet, depth=2, global_att_blocks=(1,), img_size=112, window_size=4)
narrow(tracker.SAMPromptEncoder, image_embedding_size=(8, 8), input_image_size=(112, 112))
narrow(tracker.DecoupledMemoryTransformer, num_layers=1, dim_ff=64)
narrow(detector.Transformer, dim_ff=64, enc_layers=1, dec_layers=1)
narrow(sdpose.HeatmapHead, in_channels=32, out_channels=4, deconv_out_channels=(32,), conv_out_channels=(32,))
narrow(triposplat.LatentSeqMMFlowModel, q_token_length=16, model_channels=128, num_blocks=2)
narrow(detector.SAM3Detector, embed_dim=64, num_queries=8)
supported_models.Anima.unet_extra_config = {"num_heads": 2, "crossattn_emb_channels": 64}
_IDEOGRAM = {"num_attention_heads": 1, "intermediate_size": 256, "llm_features_dim": 256}
supported_models.Ideogram4.unet_extra_config |= _IDEOGRAM
_QWEN_IMAGE = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 768}
_LUMINA = {"n_heads": 2, "n_kv_heads": 1, "axes_dims": [32, 32, 32]}
supported_models.Lumina2.unet_extra_config = _LUMINA


def _tensors(cls, **config):
    return random_tensors(lambda: cls(**config, **_BUILD))


def sample(model, shapes, width, **conditioning):
    """One step from noise, in one stream or in several."""
    streams = [normal(1, *shape) for shape in (shapes if isinstance(shapes, list) else [shapes])]
    noise = NestedTensor(streams) if len(streams) > 1 else streams[0]
    prompt = [[normal(1, 8, width), conditioning]]
    predictions = []

    def keep_prediction(apply_model, call):
        """Samplers scale their result, and add the noise back to it. Either would hide an error."""
        denoised = apply_model(call["input"], call["timestep"], **call["c"])
        predictions.append(
            denoised
            - model.model.model_sampling.calculate_denoised(
                call["timestep"], torch.zeros_like(denoised), call["input"]
            )
        )
        return denoised

    model = model.clone()
    model.set_model_unet_function_wrapper(keep_prediction)
    sigmas, blank = torch.tensor([0.7, 0.0]), noise * 0
    comfy.sample.sample(
        model, noise, 1, 1.0, "euler", "simple", prompt, prompt, blank, sigmas=sigmas, disable_pbar=True
    )
    return predictions


def _flux(**config):
    config = {
        "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 64, "hidden_size": 256,
        "mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56],
        "theta": 10_000, "patch_size": 2, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": [],
    } | config  # fmt: skip
    return _tensors(flux.Flux, **config)


def _flux2(guidance_embed):
    return _flux(
        in_channels=128, out_channels=128, vec_in_dim=None, mlp_ratio=3.0, axes_dim=[32] * 4, patch_size=1,
        qkv_bias=False, ops_bias=False, global_modulation=True, mlp_silu_act=True,
        guidance_embed=guidance_embed,
    )  # fmt: skip


def _qwen_image(**config):
    return _tensors(qwen_image.QwenImageTransformer2DModel, **_QWEN_IMAGE, **config)


def _wan(cls=wan.WanModel, **config):
    return _tensors(cls, dim=256, ffn_dim=256, num_heads=2, num_layers=2, **config)


def _lumina(**config):
    return _tensors(lumina.NextDiT, in_channels=16, n_layers=2, qk_norm=True, cap_feat_dim=64, **config)


def _z_image():
    config = {"ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "pad_tokens_multiple": 32}
    return _lumina(dim=256, n_heads=2, axes_dims=[32, 48, 48], **config)


def _with_z_image_control(model):
    """ComfyUI runs this ControlNet between the model's blocks."""
    build = partial(ZImage_Control, dim=256, n_heads=2, n_kv_heads=2, n_control_layers=1, **_BUILD)
    network = build()
    network.load_state_dict(in_floats(random_tensors(build)))
    patch = comfy.model_patcher.ModelPatcher(network, CPU, CPU)
    vae = comfy.sd.VAE(
        in_floats(random_tensors(partial(TAESD, latent_channels=16))) | {"vae_scale": torch.tensor(1.0)}
    )
    (model,) = ZImageFunControlnet().diffsynth_controlnet(
        model, patch, vae, normal(1, 64, 64, 3).sigmoid(), 1.0
    )
    return sample(model, (16, 8, 8), 64)


def _with_qwen_image_control(model):
    sd = in_floats(_tensors(QwenImageControlNetModel, **_QWEN_IMAGE))
    control = comfy.controlnet.load_controlnet_qwen_instantx(sd).set_cond_hint(normal(1, 16, 1, 8, 8))
    control.latent_format = None  # The hint is a latent already.
    return sample(model, (16, 1, 8, 8), 768, control=control)


def _lumina_checkpoint():
    encoder = encoders.gemma2()
    tokenizer = {"text_encoders.spiece_model": encoder.pop("spiece_model")}
    encoder = prefixed("text_encoders.gemma2_2b.transformer.", encoder)
    return prefixed(IN_CHECKPOINT, _lumina(dim=192, **_LUMINA)) | encoder | tokenizer


def _sd2(**config):
    return _tensors(
        openaimodel.UNetModel, image_size=32, in_channels=4, out_channels=4, model_channels=320,
        channel_mult=[1], num_res_blocks=[1], transformer_depth=[1], transformer_depth_middle=-1,
        transformer_depth_output=[0, 0], context_dim=1024, num_head_channels=64, legacy=False,
        use_spatial_transformer=True, use_linear_in_transformer=True, **config,
    )  # fmt: skip


def _find_a_pose(model):
    """Its node calls the head by itself, after the step."""
    prediction = sample(model, (4, 8, 8), 1024)
    _, scores = model.model.diffusion_model.heatmap_head(normal(1, 32, 128, 96))
    return [prediction, torch.tensor(scores[0])]


def _anima():
    return _tensors(
        anima.Anima, max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16,
        patch_spatial=2, patch_temporal=1, model_channels=256, num_blocks=2, num_heads=2,
        crossattn_emb_channels=64, pos_emb_cls="rope3d", use_adaln_lora=True,
    )  # fmt: skip


def _ace_step():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_heads": 1}
    sizes |= prefixed("encoder_", sizes)
    return _tensors(ace_step15.AceStepConditionGenerationModel, num_dit_layers=2, **sizes)


def _stable_audio():
    model = _tensors(
        audio.AudioDiffusionTransformer, io_channels=256, embed_dim=128, num_heads=2, depth=2,
        global_cond_dim=768, project_cond_tokens=True, global_cond_type="adaLN", num_memory_tokens=4,
        global_cond_shared_embed=True, timestep_features_type="expo", local_add_cond_dim=257,
        norm_type="rms_norm", attn_kwargs={"qk_norm": "rms", "differential": True},
    )  # fmt: skip
    seconds = random_tensors(lambda: NumberConditioner(768, fourier_features_type="expo"))
    conditioners = prefixed("seconds_total.", seconds) | {"prompt.padding_embedding": normal(768)}
    return prefixed("model.model.", model) | prefixed("conditioner.conditioners.", conditioners)


_LTX_2 = {
    "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 128, "cross_attention_dim": 256,
    "audio_num_attention_heads": 2, "audio_attention_head_dim": 64, "audio_cross_attention_dim": 128,
    "connector_num_layers": 1, "connector_num_attention_heads": 2, "caption_channels": 256,
    "rope_type": "split", "frequencies_precision": "float64", "use_middle_indices_grid": True,
}  # fmt: skip
_LTX_2_3 = _LTX_2 | {
    "audio_connector_attention_head_dim": 64, "connector_apply_gated_attention": True,
    "caption_proj_before_connector": True, "caption_projection_first_linear": False,
    "apply_gated_attention": True, "cross_attention_adaln": True,
}  # fmt: skip


def _ltx(config, widths):
    """The checkpoint also holds the projection that follows the text encoder."""

    def projections():
        size, bias = 49 * encoders.GEMMA_WIDTH, len(widths) > 1
        return torch.nn.ModuleDict({name: torch.nn.Linear(size, rows, bias) for name, rows in widths.items()})

    model = prefixed(IN_CHECKPOINT, _tensors(av_model.LTXAVModel, **config))
    return model | prefixed("text_embedding_projection.", random_tensors(projections))


def _joined_attention(tensors):
    """As torch's MultiheadAttention saves it. Its tensor is no layer's weight, so no converter packs it."""
    floats = in_floats(tensors)
    for key in [key for key in tensors if ".q_proj." in key and key.startswith("detector.")]:
        parts = [key.replace("q_proj", name) for name in ("q_proj", "k_proj", "v_proj")]
        tensors[key.replace("q_proj.", "in_proj_")] = torch.cat([floats[part] for part in parts])
        for part in parts:
            del tensors[part]
    return tensors


def _sam3():
    model = _tensors(detector.SAM3Model, image_model="SAM31")
    return _joined_attention(model | encoders.sam3_text())


def _loaded(model):
    """Detectors' nodes call the network itself, outside any sampler."""
    comfy.model_management.load_model_gpu(model)
    return model.model.diffusion_model


def _segment(model):
    network, picture = _loaded(model), normal(1, 3, 112, 112)
    found = network(picture, text_embeddings=normal(1, 4, 64), text_mask=torch.ones(1, 4, dtype=torch.int64))
    points = {
        "point_coords": torch.tensor([[[30.0, 40.0]]]),
        "point_labels": torch.ones(1, 1, dtype=torch.int32),
    }
    return [found["boxes"], found["scores"], found["masks"], network.forward_segment(picture, points)]


def _detect(model):
    (found,) = _loaded(model)(normal(1, 3, 64, 64))
    return [found["scores"].logit(), found["boxes"]]


class Family(NamedTuple):
    #: The name of the class in `comfy.supported_models` that the file must be taken for.
    detected_as: str
    tensors: Callable
    use: Callable
    is_checkpoint: bool = False
    config: dict | None = None

    @property
    def metadata(self):
        return self.config and {"config": json.dumps({"transformer": self.config})}


def _sampled(shapes, width, **conditioning):
    return partial(sample, shapes=shapes, width=width, **conditioning)


_PICTURE, _FRAME, _CLIP, _PACKED = (16, 8, 8), (16, 1, 8, 8), (16, 2, 8, 8), (128, 4, 4)
_SOUND_AND_CLIP = [(128, 2, 2, 2), (8, 4, 16)]
_POOLED = {"pooled_output": normal(1, 768)}


def _references(shape):
    return {"reference_latents": [normal(1, *shape)]}


MODELS = {
    "flux": Family("Flux", _flux, _sampled(_PICTURE, 64, **_POOLED)),
    "flux_fill": Family(
        "FluxInpaint",
        partial(_flux, in_channels=96),
        _sampled(_PICTURE, 64, concat_latent_image=normal(1, *_PICTURE), **_POOLED),
    ),
    "flux2_dev": Family("Flux2", partial(_flux2, True), _sampled(_PACKED, 64, **_references(_PACKED))),
    "flux2_klein": Family("Flux2", partial(_flux2, False), _sampled(_PACKED, 64, **_references(_PACKED))),
    "longcat": Family(
        "LongCatImage",
        partial(_flux, vec_in_dim=None, context_in_dim=3584, guidance_embed=False),
        _sampled(_PICTURE, 3584, **_references(_PICTURE)),
    ),
    "qwen_image": Family("NarrowQwenImage", _qwen_image, _sampled(_FRAME, 768, **_references(_FRAME))),
    "qwen_image_2511": Family(
        "NarrowQwenImage",
        partial(_qwen_image, default_ref_method="index_timestep_zero"),
        _sampled(_FRAME, 768, **_references(_FRAME)),
    ),
    "qwen_image_layered": Family(
        "NarrowQwenImage",
        partial(_qwen_image, use_additional_t_cond=True),
        _sampled(_CLIP, 768, **_references(_FRAME)),
    ),
    "qwen_image_controlled": Family("NarrowQwenImage", _qwen_image, _with_qwen_image_control),
    "wan": Family("WAN21_T2V", _wan, _sampled(_CLIP, 4096)),
    "wan_i2v": Family(
        "WAN21_T2V", partial(_wan, in_dim=36), _sampled(_CLIP, 4096, concat_latent_image=normal(1, *_CLIP))
    ),
    "wan_bernini": Family("WAN21_T2V", _wan, _sampled(_CLIP, 4096, context_latents=[normal(1, *_FRAME)])),
    "wan_vace": Family(
        "WAN21_Vace",
        partial(_wan, wan.VaceWanModel, vace_layers=1, vace_in_dim=96),
        _sampled(_CLIP, 4096, vace_frames=[normal(1, 32, 2, 8, 8)]),
    ),
    "wan_scail2": Family(
        "WAN21_SCAIL2",
        partial(_wan, wan.SCAIL2WanModel),
        _sampled(
            _CLIP,
            4096,
            clip_vision_output=SimpleNamespace(penultimate_hidden_states=normal(1, 257, 1280)),
            pose_video_latent=normal(1, 16, 2, 4, 4),
            driving_mask_28ch=normal(1, 2, 28, 4, 4),
            ref_mask_28ch=normal(1, 3, 28, 8, 8),
            **_references(_FRAME),
        ),
    ),
    "z_image": Family("NarrowZImage", _z_image, _sampled(_PICTURE, 64)),
    "z_image_controlled": Family("NarrowZImage", _z_image, _with_z_image_control),
    "lumina2": Family("Lumina2", _lumina_checkpoint, _sampled(_PICTURE, 64), is_checkpoint=True),
    "ltx_2": Family(
        "LTXAV",
        partial(_ltx, _LTX_2, {"aggregate_embed": 256}),
        _sampled(_SOUND_AND_CLIP, 256, unprocessed_ltxav_embeds=True),
        is_checkpoint=True,
        config=_LTX_2,
    ),
    "ltx_2_3": Family(
        "LTXAV",
        partial(_ltx, _LTX_2_3, {"video_aggregate_embed": 256, "audio_aggregate_embed": 128}),
        _sampled(_SOUND_AND_CLIP, 384, unprocessed_ltxav_embeds=True),
        is_checkpoint=True,
        config=_LTX_2_3,
    ),
    "anima": Family(
        "Anima", _anima, _sampled(_FRAME, 64, t5xxl_ids=torch.arange(5), t5xxl_weights=torch.ones(5))
    ),
    "ernie": Family("ErnieImage", partial(_tensors, ernie.ErnieImageModel), _sampled(_PACKED, 3072)),
    "ideogram4": Family(
        "Ideogram4",
        partial(_tensors, ideogram.Ideogram4Transformer2DModel, num_layers=2, **_IDEOGRAM),
        _sampled(_PACKED, 256),
    ),
    "void": Family(
        "CogVideoX_Inpaint",
        partial(
            _tensors,
            cogvideo.CogVideoXTransformer3DModel,
            num_attention_heads=2,
            num_layers=2,
            in_channels=48,
            patch_size_t=2,
            use_rotary_positional_embeddings=True,
        ),
        _sampled(_CLIP, 4096, concat_latent_image=normal(1, 32, 2, 8, 8)),
    ),
    "ace_step": Family(
        "ACEStep15",
        _ace_step,
        _sampled((64, 10), 1024, conditioning_lyrics=normal(1, 4, 1024), audio_codes=[[7, 900]]),
    ),
    "stable_audio_3": Family(
        "StableAudio3", _stable_audio, _sampled((256, 8), 768, seconds_total=30), is_checkpoint=True
    ),
    "hunyuan3d": Family(
        "Hunyuan3Dv2_1",
        partial(_tensors, hunyuandit.HunYuanDiTPlain, hidden_size=128, depth=3, guidance_cond_proj_dim=None),
        _sampled((64, 16), 1024),
    ),
    "triposplat": Family(
        "TripoSplat",
        partial(_tensors, triposplat.LatentSeqMMFlowModel),
        _sampled([(16, 16), (1, 5)], 1280, **_references((128, 2, 2))),
    ),
    "lotus": Family(
        "LotusD", partial(_sd2, num_classes="sequential", adm_in_channels=4), _sampled((4, 8, 8), 1024)
    ),
    "sdpose": Family(
        "SD20", lambda: prefixed(IN_CHECKPOINT, _sd2(heatmap_head=True)), _find_a_pose, is_checkpoint=True
    ),
    "rt_detr": Family("RT_DETR_v4", partial(_tensors, rtdetr_v4.RTv4), _detect),
    "sam3": Family("SAM31", _sam3, _segment, is_checkpoint=True),
}
