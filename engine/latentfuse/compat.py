"""What differs between the supported versions of transformers, from 4.53 on. No other module asks for the version."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, DynamicCache, PreTrainedTokenizerFast, cache_utils
from transformers.configuration_utils import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.utils import logging

VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
# Version 5 gathered a config's rope settings in `rope_parameters`, and joined a layer's experts into one module.
VERSION_5 = VERSION >= (5, 0)
DTYPE = "dtype" if VERSION >= (4, 56) else "torch_dtype"  # the name of a config's field, and of the loading option
CACHE_CLASSES = [
    getattr(cache_utils, name)
    for name in ("DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer")
    if hasattr(cache_utils, name)
]
EXPERTS_MODULE = import_module("transformers.integrations.moe") if VERSION_5 else None
SLIDING = "sliding_attention"


def config_file(name: str, revision: str | None) -> dict[str, Any]:
    return PretrainedConfig.get_config_dict(name, revision=revision)[0]


def read_config(name: str, revision: str | None = None) -> Any:
    """A checkpoint's config, whichever version saved it. None of the checkpoint's code is run."""
    stored = config_file(name, revision)
    if (kind := stored.get("model_type")) and kind not in transformers.CONFIG_MAPPING and "auto_map" not in stored:
        raise ValueError(
            f"{name} has the architecture {kind!r}, which transformers {transformers.__version__} does not know; "
            "upgrade transformers"
        )
    config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    if stored.get("dtype") and getattr(config, DTYPE) is None:
        setattr(config, DTYPE, getattr(torch, vars(config).pop("dtype")))
    adopt_rope_parameters(config.get_text_config())
    return config


def read_tokenizer(name: str, revision: str | None, config: Any, stored: dict[str, Any]) -> Any:
    """A checkpoint's tokenizer, whichever version saved it. `stored` is its tokenizer_config.json."""
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    if VERSION_5:  # where mistral-common is installed, Mistral's would be a tokenizer with no chat template
        return AutoTokenizer.from_pretrained(name, config=config, mistral_format=False, **options)
    if isinstance(extra := stored.get("extra_special_tokens"), list):
        options |= {"extra_special_tokens": {}, "additional_special_tokens": extra}
    if stored.get("tokenizer_class") == "TokenizersBackend":
        return PreTrainedTokenizerFast.from_pretrained(name, **options)
    return AutoTokenizer.from_pretrained(name, config=config, **options)


def adopt_rope_parameters(config: Any) -> None:
    """Version 4 ignores the `rope_parameters` that version 5 saves, and would rotate by its defaults."""
    if VERSION_5 or not (ropes := vars(config).pop("rope_parameters", None)):
        return
    rope = dict(ropes.get("full_attention") or ropes)
    if SLIDING in ropes and hasattr(config, "rope_local_base_freq"):
        config.rope_local_base_freq = ropes[SLIDING]["rope_theta"]
    shared = ["rope_theta", "partial_rotary_factor"]
    for name in [*shared, "original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else shared:
        if name in rope:
            setattr(config, name, rope.pop(name))
    config.rope_scaling = None if rope.get("rope_type", "default") == "default" else rope


def rope_parameters(config: Any) -> dict[str, Any]:
    """As version 5 has them: one rope's settings, or those of a rope for each layer type."""
    if VERSION_5:
        return config.rope_parameters
    scaling = getattr(config, "rope_scaling", None) or {}
    rope = {**scaling, "rope_type": scaling.get("rope_type", scaling.get("type", "default"))}
    rope |= {"rope_theta": config.rope_theta, "partial_rotary_factor": getattr(config, "partial_rotary_factor", 1)}
    if rope["rope_type"] == "longrope":
        length = getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
        rope["original_max_position_embeddings"] = length
    if config.model_type not in ("gemma3_text", "olmo3"):  # whose sliding layers are never scaled
        return rope
    theta = getattr(config, "rope_local_base_freq", config.rope_theta)
    return {"full_attention": rope, SLIDING: {"rope_type": "default", "rope_theta": theta}}


def scaled_frequencies(config: Any, rope_type: str, length: int, *layer_type: str) -> tuple[Tensor, float]:
    """A scaled rope's frequencies, and its factor on cos and sin."""
    which = {"layer_type": layer_type[0]} if VERSION_5 and layer_type else {}
    return ROPE_INIT_FUNCTIONS[rope_type](config, device=None, seq_len=length, **which)


def rotary_embedding(decoder: Any, *layer_type: str) -> tuple[Any, tuple[str, ...]]:
    """The module that rotates such layers of a live model, and its arguments after the positions."""
    if VERSION_5 or not layer_type:
        return decoder.rotary_emb, layer_type
    if hasattr(decoder, "rotary_embs"):
        return decoder.rotary_embs[layer_type[0]], ()
    return decoder.rotary_emb_local if layer_type == (SLIDING,) else decoder.rotary_emb, ()


def fill_buffers(decoder: Any, module: Any) -> None:
    """Gives the buffers of a module that was built on the meta device the values that loading would."""
    if VERSION_5:
        decoder._init_weights(module)
    elif hasattr(module, "rope_init_fn"):
        module.inv_freq.copy_(module.rope_init_fn(module.config, None)[0])
    else:
        module.embed_scale.fill_(decoder.config.hidden_size**0.5)


def body(model: Any) -> Any:
    """The model without its LM head. In version 4, Gemma 3's `base_model` is the whole model."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def experts_implementation(config: Any) -> str:
    return getattr(config, "_experts_implementation", None) or "eager"


def cache_tensors(cache: Any) -> list[Tensor]:
    """The keys and then the values of each layer of a DynamicCache."""
    if VERSION >= (4, 54):
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return [tensor for pair in zip(cache.key_cache, cache.value_cache, strict=True) for tensor in pair]


def cache_maker(config: Any, like: Tensor) -> Callable[[Sequence[Tensor]], Any]:
    """The inverse of `cache_tensors`: it makes the cache that such a model returns, in the dtype of `like`."""
    if VERSION < (4, 56):  # a model's own cache keeps every position, in sliding layers too
        return lambda tensors: DynamicCache.from_legacy_cache(list(zip(tensors[::2], tensors[1::2], strict=True)))
    empty = DynamicCache(config=config)
    for layer in empty.layers:
        layer.lazy_initialization(*[like] * (2 if VERSION_5 else 1))  # it reads only their dtype and device

    def make(tensors: Sequence[Tensor]) -> Any:
        cache = copy(empty)  # a millisecond quicker than making one
        cache.layers = [copy(layer) for layer in cache.layers]
        for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
            if layer.is_sliding:
                layer.update(keys, values)
            else:  # `update` would copy them again
                layer.keys, layer.values = keys, values
        return cache

    return make


def generate_with_loop(model: Any, loop: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """transformers prepares the call, and `loop` decodes, as a `custom_generate` function does."""
    if VERSION >= (4, 56):
        return type(model).generate(model, **arguments | {"custom_generate": loop})

    def decode(input_ids: Tensor, *scorers: Any, synced_gpus: Any = None, streamer: Any = None, **rest: Any) -> Any:
        return loop(model, input_ids, **rest)

    loops = ["_sample", "_beam_search", "_group_beam_search", "_constrained_beam_search", "_contrastive_search"]
    vars(stand_in := copy(model)).update(dict.fromkeys([*loops, "_assisted_decoding", "_dola_decoding"], decode))
    return type(model).generate(stand_in, **arguments)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    with ExitStack() as stack:
        if hasattr(logging, "set_tqdm_hook"):
            hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
            stack.callback(logging.set_tqdm_hook, hook)
        else:  # `disable_progress_bar` would change the hub's setting too
            stack.callback(setattr, logging, "_tqdm_active", logging.is_progress_bar_enabled())
            logging._tqdm_active = False
        yield
