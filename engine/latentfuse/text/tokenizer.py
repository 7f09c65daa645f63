"""Loads a checkpoint's tokenizer, and runs none of the checkpoint's code."""

import threading
from typing import Any

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name

from latentfuse import compat
from latentfuse.repository import Repository

# Whether markers stay text is a switch on the tokenizer, which each call sets and which engines may share.
TOKENIZING = threading.RLock()


def load_tokenizer(files: Repository, config: Any = None) -> Any:
    """An adapter with no tokenizer of its own has its base's. `config` is the model's, if it has been read."""
    home = files if _has_own(files) else files.base
    model, version = home.name, {"revision": home.revision}
    # AutoTokenizer loads any class that the checkpoint names, and no longer tells it to refuse the checkpoint's code.
    stored = get_tokenizer_config(model, **version)
    name = stored.get("tokenizer_class")
    name = name or getattr(config, "tokenizer_class", None)
    name = name or compat.config_file(model, home.revision).get("tokenizer_class")
    named = name and tokenizer_class_from_name(name)
    if named and not (isinstance(named, type) and issubclass(named, PreTrainedTokenizerBase)):
        raise ValueError(f"checkpoint {model} has {name!r} as its tokenizer_class, which is not a tokenizer")
    tokenizer = compat.read_tokenizer(model, home.revision, config, stored)
    # Before 5.22, transformers builds the class that the config names, even where tokenizer.json is of another kind.
    return PreTrainedTokenizerFast.from_pretrained(model, **version) if loses_spaces(tokenizer) else tokenizer


def has_tokenizer(files: Repository) -> bool:
    """AutoTokenizer would make an empty tokenizer for a folder that has none."""
    return _has_own(files) or _has_own(files.base)


def loses_spaces(tokenizer: Any) -> bool:
    with TOKENIZING:
        text = tokenizer.decode(tokenizer.encode("a b", add_special_tokens=False), clean_up_tokenization_spaces=False)
    return text.strip() in ("ab", "a\u0120b")  # the second is a byte-level token's own spelling of a space


def _has_own(files: Repository) -> bool:
    try:
        return files.file("tokenizer_config.json") is not None
    except OSError:
        return False
