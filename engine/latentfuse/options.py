"""Derives command-line options, settings files and `--set` from dataclasses of settings."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tomli

from latentfuse.evaluation.settings import InputError
from latentfuse.methods import import_object, method_class
from latentfuse.methods.settings import suggestion

Settings = TypeVar("Settings")

_SWITCH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_MOST_BYTES = 1 << 20  # in a settings file
_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _choices(field: dataclasses.Field[Any]) -> Sequence[str]:
    literal = re.findall(r"'([^']*)'", str(field.type)) if "Literal[" in str(field.type) else ()
    return field.metadata.get("choices") or literal


def parse_value(field: dataclasses.Field[Any], text: str) -> Any:
    """Reads by the annotation's words, since a method's types need not be importable before torch is."""
    words = re.findall(r"\w+", str(field.type))
    kinds = [word for word in words if word in ("bool", "int", "float", "str", "tuple", "list", "dict", "Callable")]
    kind = kinds[0] if kinds else None
    if choices := _choices(field):
        if (choice := text if text in choices else _ALIASES.get(text)) not in choices:
            raise InputError(f"{text!r} is not known; {suggestion(text, choices)}")
        return choice
    # A text that is None unless it is set has no need of a word for that, so there "none" stays text.
    if text.lower() in ("none", "null") and (kind != "str" if field.default is None else "None" in words):
        return None
    if kind == "Callable" or ((kind is None or "Callable" in words) and re.fullmatch(r"[\w.]+:[\w.]+", text)):
        return import_object(text)
    try:
        if kind == "bool":
            return _SWITCH[text.lower()]
        if kind in ("int", "float", "str"):
            return {"int": int, "float": float, "str": str}[kind](text)
        value = json.loads(text) if kind == "dict" else _json_or_text(text)
    except (KeyError, ValueError):
        wanted = {"bool": "true or false", "int": "a whole number", "float": "a number"}.get(str(kind), "JSON")
        raise InputError(f"{text!r} is not {wanted}") from None
    if kind in ("tuple", "list"):
        items = value if isinstance(value, list) else [_json_or_text(item) for item in text.split(",")]
        return tuple(items) if kind == "tuple" else items
    return value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _argument(field: dataclasses.Field[Any], text: str) -> Any:
    try:
        return parse_value(field, text)
    except InputError as error:
        raise argparse.ArgumentTypeError(error) from None


class Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, allow_abbrev=False)
        self._repeated: set[str] = set()  # the options that are given once for each value

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def add_settings(self, settings: type) -> None:
        group = self.add_argument_group(settings.__doc__)
        for field in dataclasses.fields(settings):
            flag, help = "--" + field.name.replace("_", "-"), field.metadata["help"]
            if isinstance(field.default, bool):
                help += " (default: on)" if field.default else ""
                group.add_argument(flag, action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=help)
            elif field.default == ():
                metavar = field.metadata["metavar"] or "TEXT"
                self._repeated.add(
                    group.add_argument(
                        flag, action="append", metavar=metavar, default=argparse.SUPPRESS, help=help
                    ).dest
                )
            else:
                help += "" if field.default is None else f" (default: {field.default})"
                plain = {"int": "N", "flo": "X"}.get(str(field.type)[:3], "TEXT")
                metavar = field.metadata["metavar"] or "|".join(_choices(field)) or plain
                parse = partial(_argument, field)
                group.add_argument(flag, type=parse, metavar=metavar, default=argparse.SUPPRESS, help=help)

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Options on the command line win over those in a --config file."""
        arguments = self._parse_strictly(words)
        if not getattr(arguments, "config", None):
            return arguments
        try:
            merged = self._parse_strictly([*self._file_words(Path(arguments.config).expanduser()), *words])
        except ValueError as error:
            raise InputError(f"{arguments.config}: {error}") from None
        except RecursionError:
            raise InputError(f"{arguments.config}: too deeply nested to hold options") from None
        vars(merged).update({name: value for name, value in vars(arguments).items() if name in self._repeated})
        return merged

    def _parse_strictly(self, words: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            raise InputError(f"unknown option {flag}; {suggestion(flag, self._option_string_actions)}")
        if unknown:
            self.error(f"unexpected {unknown[0]!r}; put quotes around a value with spaces")
        return arguments

    def _file_words(self, path: Path) -> list[str]:
        """A TOML or JSON file as the options that it stands for."""
        if path.suffix.lower() not in (".toml", ".json"):
            raise InputError("a settings file must be .toml or .json")
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise InputError(f"{size:,} bytes are too many for a settings file; questions go to --dataset")
        content = (json if path.suffix.lower() == ".json" else tomli).loads(path.read_text("utf-8-sig"))
        if not isinstance(content, dict):
            raise InputError('it must hold an object, such as {"limit": 10}')
        words = []
        for key, value in content.items():
            name = key.lower().replace("_", "-")
            if name == "set" or (name in self._repeated and value is not None):
                listed = (
                    _assignments(value) if isinstance(value, dict) else value if isinstance(value, list) else [value]
                )
                words += [f"--{name}={assignment}" for assignment in listed]
            elif isinstance(value, bool) and f"--no-{name}" in self._option_string_actions:
                words.append(f"--{name}" if value else f"--no-{name}")
            elif value is not None:
                words.append(f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
        return words


def _assignments(table: dict[str, Any], prefix: str = "") -> list[str]:
    found = []
    for key, value in table.items():
        if isinstance(value, dict) and not prefix:  # one method's settings
            found += _assignments(value, f"{key}.")
        else:
            found.append(f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value, default=str)}")
    return found


def settings_from(arguments: argparse.Namespace, settings: type[Settings]) -> Settings:
    return settings(**{name: value for name, value in vars(arguments).items() if name in setting_fields(settings)})


def setting_fields(settings: type) -> dict[str, dataclasses.Field[Any]]:
    fields = dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ()
    return {field.name: field for field in fields if field.init}


def _former(method: type) -> dict[str, Any]:
    return {name: it.metadata["former"] for name, it in setting_fields(method).items() if "former" in it.metadata}


class AmbiguousSetting(InputError):
    """A key that means different things in these `methods`."""

    def __init__(self, assignment: str, key: str, meanings: dict[str, str | None]) -> None:
        listed = " or ".join(f"{name}.{key} ({meaning})" for name, meaning in meanings.items() if meaning)
        super().__init__(f"--set {assignment}: {key} means different things in these methods; write {listed}")
        self.methods = list(meanings)


def build_methods(names: str, assignments: Sequence[str], strict: bool = True, former: bool = False) -> dict[str, Any]:
    """`key=value` goes to each method that has the key, and `method.key=value`, which wins, to one.

    If `strict`, a key must mean the same in each method that it goes to, which is so if its help is the same.
    With `former`, a setting that is not given has its former default, where that has changed.
    """
    classes = {name: method_class(name) for name in map(str.strip, names.split(",")) if name}
    if not classes:
        raise InputError("--method is empty; name one, such as cot")
    values: dict[str, dict[str, Any]] = {name: _former(it) if former else {} for name, it in classes.items()}
    for assignment in sorted(assignments, key=lambda assignment: "." in assignment.partition("=")[0]):
        target, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value; write KEY=VALUE, such as steps=20")
        owner, _, key = target.strip().rpartition(".")
        if owner and owner not in classes:
            raise InputError(f"--set {assignment}: {owner} is not a method of this run; {suggestion(owner, classes)}")
        key = key.replace("-", "_")
        fields = {name: setting_fields(classes[name]) for name in ([owner] if owner else classes)}
        known = dict.fromkeys(key for own in fields.values() for key in own)
        if key not in known:
            way_out = suggestion(key, known) if known else "there are no settings to choose from"
            raise InputError(f"--set {assignment}: {key} is not a setting of {' or '.join(fields)}; {way_out}")
        if not owner:
            targets = {it.partition("=")[0].strip().rpartition(".")[::2] for it in assignments}
            named = {name for name, other in targets if other.replace("-", "_") == key}
            fields = {name: own for name, own in fields.items() if name not in named}
            meanings = {name: own[key].metadata.get("help") for name, own in fields.items() if key in own}
            if strict and len(set(meanings.values()) - {None}) > 1:
                raise AmbiguousSetting(assignment, key, meanings)
        for name, own in fields.items():
            try:
                values[name] |= {key: parse_value(own[key], text)} if key in own else {}
            except ValueError as error:
                raise InputError(f"--set {assignment}: {error}") from None
    try:
        return {name: classes[name](**values[name]) for name in classes}
    except TypeError as error:  # a setting with no default
        raise InputError(f"{error}; give it with --set") from None
