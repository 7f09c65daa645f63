"""What differs between the supported versions of transformers, from 4.53 on. No other module asks for the version."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast, cache_utils
from transformers.configuration_utils import PretrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPast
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
CACHE_NAMES = ("cache", "past_key_values", "past_key_value")  # the newest first; the last is that of old layers
CACHE_NAME = next(name for name in CACHE_NAMES if name in BaseModelOutputWithPast.__dataclass_fields__)
LAYER_CACHE_NAME = CACHE_NAME if VERSION >= (4, 56) else "past_key_value"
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


def decoder(model: Any) -> Any:
    """The module that holds the text model's layers. In 4.56, `get_decoder` gives None for most families."""
    found = model.get_decoder()
    return body(model) if found is None else found


def experts_module() -> Any:
    """It is imported late, as it brings in torch's compiler, which would add a tenth to every start."""
    return import_module("transformers.integrations.moe") if VERSION_5 else None


def experts_implementation(config: Any) -> str:
    return getattr(config, "_experts_implementation", None) or "eager"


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


def cache_among(arguments: dict[str, Any]) -> Any:
    """The cache in a call of a model or of a layer, or None."""
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def holds_a_state(cache: Any, index: int) -> bool:
    """Whether that layer of a DynamicCache is for a recurrent state, in the form that the functions below know."""
    kind, layers = getattr(cache_utils, "LinearAttentionLayer", None), getattr(cache, "layers", ())
    return index < len(layers) and type(layers[index]) is kind and hasattr(layers[index], "cumulative_length_linear")


def cache_state(cache: Any, index: int) -> tuple[int, int | None] | None:
    """The positions that a DynamicCache's layer has seen, and its window. None if it is of another kind than these."""
    if VERSION < (4, 54) or index >= len(cache.layers):
        return cache.get_seq_length(index), None
    layer = cache.layers[index]
    if holds_a_state(cache, index):
        length = int(layer.get_seq_length())
        return (length, None) if not layer.record_past and layer.has_previous_state == {0: length > 0} else None
    return (layer.get_seq_length(), vars(layer).get("sliding_window")) if type(layer) in CACHE_CLASSES else None


def cached_layer(cache: Any, index: int) -> tuple[Tensor, Tensor]:
    """The keys and values of one layer of a DynamicCache, or its state. No call reads a convolution's oldest input."""
    if holds_a_state(cache, index):
        return cache.layers[index].conv_states[0][..., 1:], cache.layers[index].recurrent_states[0]
    if VERSION < (4, 54):
        return cache.key_cache[index], cache.value_cache[index]
    return cache.layers[index].keys, cache.layers[index].values


def extend_cache(cache: Any, layers: range, tensors: Sequence[Tensor], positions: int) -> None:
    """Add `positions`, given as `cached_layer`'s tensors for one layer after another. The cache gets copies."""
    for index, keys, values in zip(layers, tensors[::2], tensors[1::2], strict=True):
        if holds_a_state(cache, index):
            cache.update_conv_state(keys, index, conv_kernel_size=keys.shape[-1] + 1)
            cache.update_recurrent_state(values, index)
            cache.layers[index].cumulative_length_linear.add_(positions - keys.shape[-1])
            continue
        cache.update(*((keys, values) if VERSION >= (4, 56) else (keys.clone(), values.clone())), index)


def layers_return_tuples(decoder: Any) -> bool:
    """Version 4 moved its families one at a time from `(hidden_states, ...)` to the tensor alone."""
    return not VERSION_5 and "layer_outputs" in inspect.unwrap(type(decoder).forward).__code__.co_varnames


def layer_stream(output: Any) -> Tensor:
    """The hidden states in what a decoder layer returns."""
    return output[0] if isinstance(output, tuple) else output
