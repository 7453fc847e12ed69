"""The blueprints' text encoders, as narrow as ComfyUI's detection allows, and what is asked of them."""

import base64
import functools
import io
import json
from collections.abc import Callable
from typing import NamedTuple

import comfy.clip_model
import comfy.ops
import sentencepiece
import torch
import transformers
from comfy.text_encoders import ace15, llama, qwen3vl, qwen35, qwen_vl, sa3, sam3_clip, t5

from paged_quant.harness.architectures import COMFY

from .weights import as_bytes, narrow, normal, prefixed, random_tensors

PROMPT = "a red kite"
VOCABULARY = 256
GEMMA_WIDTH = 64
_ONE_SMALL_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
_LANGUAGE = {"vocab_size": VOCABULARY, "intermediate_size": 16, "num_hidden_layers": 3, **_ONE_SMALL_HEAD}
# The depths reach the last layer that the conditioning is taken from, or that ComfyUI knows the model by.
_LANGUAGE_BY_CONFIG = {
    "Mistral3Small24BConfig": {"num_hidden_layers": 30, "intermediate_size": 8},
    "Qwen3_4BConfig": {"num_hidden_layers": 28},
    "Qwen3VL_8BConfig": {"num_hidden_layers": 36, "rope_dims": [4, 2, 2]},
    "Qwen25_7BVLI_Config": {
        "hidden_size": 128,
        "head_dim": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    },
    "Gemma2_2B_Config": {"hidden_size": GEMMA_WIDTH},
    "Gemma3_12B_Config": {"hidden_size": GEMMA_WIDTH, "num_hidden_layers": 48},
    "Qwen3_4B_ACE15_lm_Config": {"hidden_size": 2560},
    "T5GemmaEncoderConfig": {"hidden_size": 64},
    "Qwen35Config": {
        "hidden_size": 128,
        "num_hidden_layers": 4,
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
}


def _fold_tokens(module):
    """The tokenizers that come with ComfyUI keep their whole vocabulary."""
    for table in (child for child in module.children() if isinstance(child, torch.nn.Embedding)):
        table.register_forward_pre_hook(lambda table, inputs: (inputs[0] % table.num_embeddings,))


def _narrow_config(cls, change):
    build = cls.__init__

    def narrowed(self, config, *args, **kwargs):
        build(self, change(config), *args, **kwargs)
        _fold_tokens(self)

    cls.__init__ = narrowed


def _small_language_model(config):
    vars(config).update(_LANGUAGE | _LANGUAGE_BY_CONFIG.get(type(config).__name__, {}))
    return config


for _class in (llama.Llama2_, qwen35.Qwen35Transformer, sa3.T5GemmaEncoder):
    _narrow_config(_class, _small_language_model)
_narrow_config(t5.T5, lambda config: config | {"d_model": 8, "num_heads": 2, "vocab_size": VOCABULARY})
_SMALL_CLIP = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
_narrow_config(comfy.clip_model.CLIPTextModel, lambda config: config | _SMALL_CLIP)
llama.GEMMA3_VISION_CONFIG.update(_SMALL_CLIP)
narrow(qwen_vl.Qwen2VLVisionTransformer, hidden_size=64, intermediate_size=32, num_heads=2, num_layers=2)
qwen35.QWEN35_MODELS["qwen35_2b"]["vision"] = {"hidden_size": 64, "intermediate_size": 32, "depth": 2}
qwen3vl.QWEN3VL_VISION["qwen3vl_8b"].update(
    hidden_size=64, intermediate_size=32, depth=4, deepstack_visual_indexes=[1, 2, 3]
)
ace15.sample_manual_loop_no_classes = functools.partial(
    ace15.sample_manual_loop_no_classes, audio_start_id=100, audio_end_id=200, eos_token_id=50
)
# Reading a tokenizer takes longer than a whole test. Any tokens will do, so Qwen 3.5 shares Qwen 2.5's.
for _class in (transformers.CLIPTokenizer, transformers.T5TokenizerFast, transformers.Qwen2Tokenizer):
    _class.from_pretrained = functools.cache(_class.from_pretrained)
_read_qwen_tokenizer = transformers.Qwen2Tokenizer.from_pretrained
transformers.Qwen2Tokenizer.from_pretrained = lambda path: _read_qwen_tokenizer(
    path.replace("35_tok", "25_tok")
)


@functools.cache
def _sentencepiece():
    model = io.BytesIO()
    options = {"model_type": "char", "vocab_size": 12, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([PROMPT]), model_writer=model, **options)
    return {"spiece_model": as_bytes(model.getvalue())}


def _tekken():
    words = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    config = {"default_num_special_tokens": 16, "default_vocab_size": 272}
    tokenizer = {"config": config, "vocab": words, "special_tokens": [{"rank": 1, "token_str": "<s>"}]}
    return {"tekken_model": as_bytes(json.dumps(tokenizer).encode())}


def _tensors(cls, config=None, **attributes):
    config = json.loads((COMFY / config).read_text()) if isinstance(config, str) else config or {}
    cls = type(cls.__name__, (cls,), attributes)
    return random_tensors(lambda: cls(config, torch.bfloat16, "cpu", comfy.ops.manual_cast))


def _with_transformers_names(tensors):
    return {
        key.replace("model.", "model.language_model.", 1)
        .replace("visual.", "model.visual.")
        .replace("model.language_model.lm_head", "lm_head"): tensor
        for key, tensor in tensors.items()
    }


def t5_xxl():
    return _tensors(t5.T5, "text_encoders/t5_config_xxl.json")


def gemma2():
    return _tensors(llama.Gemma2_2B) | _sentencepiece()


def gemma3():
    return _tensors(llama.Gemma3_12B) | _sentencepiece()


def sam3_text():
    """In OpenCLIP's names, with q, k and v in one tensor, which ComfyUI takes apart."""
    tensors = _tensors(comfy.clip_model.CLIPTextModel, sam3_clip.SAM3_CLIP_CONFIG)
    names = {
        "text_model.embeddings.position_embedding.weight": "positional_embedding",
        "text_model.embeddings.": "",
        "text_model.final_layer_norm": "ln_final",
        "text_model.encoder.layers": "transformer.resblocks",
        "layer_norm": "ln_",
        "mlp.fc1": "mlp.c_fc",
        "mlp.fc2": "mlp.c_proj",
        "self_attn": "attn",
    }
    del tensors["text_projection.weight"]  # as in the file that the blueprints name
    for old, new in names.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return prefixed("detector.backbone.language_backbone.encoder.", tensors)


def encode(clip, **options):
    """With some padding, but not the hundreds of tokens that many tokenizers ask for."""
    ((conditioning, extra),) = clip.encode_from_tokens_scheduled(
        clip.tokenize(PROMPT, min_length=16, **options)
    )
    codes = torch.tensor(extra.get("audio_codes", []))
    return [conditioning, extra.get("pooled_output"), extra.get("conditioning_lyrics"), codes]


def _picture():
    return normal(1, 56, 56, 3).sigmoid()


def _encode_with_a_picture(clip):
    return [encode(clip), encode(clip, images=[_picture()])]


def encode_and_write(clip):
    """As the prompt enhancers do."""
    tokens = clip.tokenize(PROMPT, min_length=1)
    return [encode(clip), torch.tensor(clip.generate(tokens, max_length=4, seed=1))]


def _encode_a_song(clip):
    return encode(clip, lyrics="la la", duration=1, min_tokens=2, generate_audio_codes=True)


class Encoder(NamedTuple):
    type: str
    #: Each gives the tensors of one file.
    files: list[Callable]
    use: Callable = encode


def _qwen25_vl():
    return _tensors(llama.Qwen25_7BVLI)


def _qwen3_4b():
    return _tensors(llama.Qwen3_4B)


ENCODERS = {
    "clip_l_and_t5": Encoder(
        "flux", [lambda: _tensors(comfy.clip_model.CLIPTextModel, "sd1_clip_config.json"), t5_xxl]
    ),
    "t5_for_cogvideox": Encoder("cogvideox", [t5_xxl]),
    "umt5": Encoder(
        "wan", [lambda: _tensors(t5.T5, "text_encoders/umt5_config_xxl.json") | _sentencepiece()]
    ),
    "t5_gemma": Encoder("stable_audio", [lambda: _tensors(sa3.T5GemmaModel) | _sentencepiece()]),
    "mistral": Encoder(
        "flux2", [lambda: _tensors(llama.Mistral3Small24B, {"final_norm": False}) | _tekken()]
    ),
    "ministral": Encoder("flux2", [lambda: _tensors(llama.Ministral3_3B) | _tekken()], encode_and_write),
    "qwen25_vl": Encoder("qwen_image", [_qwen25_vl], _encode_with_a_picture),
    "qwen25_vl_for_longcat": Encoder("longcat_image", [_qwen25_vl], _encode_with_a_picture),
    "qwen3_06b": Encoder("stable_diffusion", [lambda: _tensors(llama.Qwen3_06B)]),
    "qwen3_4b_for_klein": Encoder("flux2", [_qwen3_4b]),
    "qwen3_4b_for_z_image": Encoder("lumina2", [_qwen3_4b]),
    "qwen3_vl": Encoder(
        "ideogram4", [lambda: _with_transformers_names(_tensors(qwen3vl.Qwen3VL, model_type="qwen3vl_8b"))]
    ),
    "qwen35": Encoder(
        "stable_diffusion",
        [lambda: _with_transformers_names(_tensors(qwen35.Qwen35, model_type="qwen35_2b"))],
        encode_and_write,
    ),
    "ace_step": Encoder(
        "ace",
        [lambda: _tensors(llama.Qwen3_06B_ACE15), lambda: _tensors(llama.Qwen3_4B_ACE15_lm)],
        _encode_a_song,
    ),
}
