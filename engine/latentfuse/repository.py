"""A model's files, in a folder or on the hub, and the base model that an adapter's files name."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# In the order in which transformers and peft look for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def require_folder_or_hub_id(model: str, role: str = "model") -> None:
    """The hub's own error for a mistyped path speaks only of repository names."""
    if not os.path.isdir(model) and (os.path.isfile(model) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model)):
        raise ValueError(f"{role} {model!r} is not a folder, nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct")


def read_json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise ValueError(f"{path} is damaged: it is not a JSON object; restore it")


class Repository:
    def __init__(self, name: str | os.PathLike[str], revision: str | None = None, role: str = "model") -> None:
        self.name, self.revision = os.path.expanduser(name), revision
        self._commit: str | None = None  # of the first file from the hub, so that all come from one version
        require_folder_or_hub_id(self.name, role)

    def file(self, name: str) -> Path | None:
        """None if there is no such file, or if it is not in the cache and the hub is out of reach."""
        if os.path.isdir(self.name):
            return path if (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        # The cache also remembers which files a commit lacks.
        found = try_to_load_from_cache(self.name, name, revision=self._commit) if self._commit else None
        try:
            found = found or hf_hub_download(self.name, name, revision=self._commit or self.revision)
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client's own are not OSErrors
            raise OSError(f"{name} of {self.name} could not be downloaded: {' '.join(str(error).split())}") from error
        if not isinstance(found, str):
            return None
        self._commit = Path(found).parents[name.count("/")].name
        return Path(found)

    def first_file(self, *names: str) -> Path:
        if path := next(filter(None, map(self.file, names)), None):
            return path
        reach = "" if os.path.isdir(self.name) else ", or it is not in the cache and the hub is out of reach"
        raise FileNotFoundError(f"{self.name} has no file named {' or '.join(names)}{reach}")

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The adapter's config, if these are an adapter's files."""
        path = None
        with suppress(OSError):  # reading the model's config says what is wrong with a hub id
            self.file(CONFIG)
            path = self.file(ADAPTER_CONFIG)
        return read_json(path) if path else None

    @cached_property
    def base(self) -> Repository:
        """Where the config and the full weights are: here, unless this is an adapter."""
        if self.adapter is None:
            return self
        if os.path.isdir(self.name) and (whole := next(filter(self.file, WEIGHTS), None)):
            raise ValueError(
                f"{self.name} holds both a model ({whole}) and an adapter ({ADAPTER_CONFIG}), which may be merged "
                "into it already; move one of them to a folder of its own"
            )
        if not (name := self.adapter.get("base_model_name_or_path")) or not isinstance(name, str):
            raise ValueError(f"{ADAPTER_CONFIG} of {self.name} names no base model; set its base_model_name_or_path")
        role = f"in {ADAPTER_CONFIG} of {self.name}, base_model_name_or_path"
        return Repository(name, self.adapter.get("revision"), role)
