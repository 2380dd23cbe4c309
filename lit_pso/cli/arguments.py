"""What a command does to its arguments around parsing them."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lit_pso.core.errors import UserError
from lit_pso.io.files import place

_OF_THE_MODEL = "optimizer", "lr_scheduler"  # LightningCLI has these at the top.
_PACKAGE = Path(__file__).parents[1]
_LISTS = "columns", "exclude", "given", "target", "categorical", "na_values"
_COLUMN_FLAGS = "--keep", *(f"--data.{name}" for name in _LISTS)


def find_config(name: str) -> Path:
    """A config in the current folder or, failing that, among the shipped ones."""
    roots = Path(), _PACKAGE, _PACKAGE.parent  # A wheel ships them inside the package.
    shipped = Path("configs", name.removeprefix("configs/"))
    for path in (Path(name), *(root / shipped for root in roots)):
        if path.is_file():
            return path
    found = [p.relative_to(root) for root in roots[1:] for p in root.glob("configs/*.yaml")]
    names = ", ".join(sorted(map(str, found)))
    raise UserError(f"No config file {name}. The shipped ones for your own data are {names}.")


def _with_bases(config: Path, overlays: tuple[Path, ...] = ()) -> list[Path]:
    """A config after the one that its `base` key names, which it overlays."""
    try:
        content = yaml.safe_load(config.read_text("utf-8-sig"))
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{config} is not valid YAML: {error}") from error
    if not isinstance(content, dict) or not content.get("base"):
        return [config]
    beside = config.parent / str(content["base"])
    base = (beside if beside.is_file() else find_config(str(content["base"]))).resolve()
    if base in overlays:
        raise UserError(f"The bases of {config} lead back to it.")
    return [*_with_bases(base, (*overlays, base)), config]


def _columns(flag: str, text: str) -> str:
    """Column names as JSON. YAML would read a column called NO as false, and want brackets."""
    if text == "null":
        return text
    try:
        names = yaml.load(text, yaml.BaseLoader) if text.startswith("[") else [text]
    except yaml.YAMLError as error:
        raise UserError(f"{flag} takes a list such as '[a,\"b, c\"]', not {text}.") from error
    columns = [int(name) if re.fullmatch(r"0|-?[1-9]\d*", str(name)) else name for name in names]
    return json.dumps(columns)


def _with_nulls(flags: list[str]) -> list[str]:
    """Turn `--model.part.inner null` into a config, the only form in which the parser takes it."""
    words = [word for flag in flags for word in re.split("=(?=null$)", flag)]
    result: list[str] = []
    for word in words:
        keys = result[-1].replace(".init_args", "").split(".") if result else []
        if word == "null" and len(keys) > 2 and keys[0] == "--model":
            config: Any = None
            for key in reversed(keys[1:]):
                config = {"init_args": {key: config}}
            result[-1], word = "--config", json.dumps({"model": config})
        result.append(word)
    return result


def _parts(config: str) -> list[str]:
    """A config, with any optimiser and scheduler at its top moved into the model's arguments."""
    content = yaml.safe_load(config)
    moved = {k: content.pop(k) for k in _OF_THE_MODEL if isinstance(content, dict) and k in content}
    return (
        list(map(yaml.safe_dump, [content, {"model": {"init_args": moved}}])) if moved else [config]
    )


def early_arguments(args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The flags that decide how to parse the others, and all arguments with the configs first."""
    configs: list[Path] = []
    flags: list[str] = []
    remaining = iter(args)
    for arg in remaining:
        flag, joined, value = arg.partition("=")
        if flag in ("--config", "-c"):
            configs += _with_bases(find_config(value if joined else next(remaining, "")))
        elif flag in _COLUMN_FLAGS:
            flags.append(f"{flag}={_columns(flag, value if joined else next(remaining, ''))}")
        elif flag.partition(".")[0] in (f"--{name}" for name in _OF_THE_MODEL):
            flags.append(f"--model.{arg[2:]}")
        else:
            flags.append(arg)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ckpt_path", type=place)
    parser.add_argument("--init_from", type=place)
    parser.add_argument("--trust", default="false", type=str.lower)
    early = parser.parse_known_args(flags, argparse.Namespace(config=configs))[0]
    # Given a path, the parser would read it in the locale's encoding.
    contents = (part for config in configs for part in _parts(config.read_text("utf-8-sig")))
    return early, [f"--config={text}" for text in contents] + _with_nulls(flags)


def changes(stored: Any, given: Any, flag: str) -> Iterator[str]:
    """The flags whose values differ between a checkpoint's spec and the command's."""
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        if stored != given:
            yield flag
    elif stored.get("class_path") != given.get("class_path"):
        yield flag
    else:
        for key in given:
            inner = flag if key == "init_args" else f"{flag}.{key}"
            yield from changes(stored.get(key), given[key], inner)


def bare_classes(config: dict[str, Any]) -> Iterator[dict[str, str]]:
    """As specs, the text in a config's sections and trainer settings that could name a class."""
    trainer = config.get("trainer")
    values = [value for key, value in config.items() if key != "name"]
    if isinstance(trainer, dict):
        values += [value for key, value in trainer.items() if key != "default_root_dir"]
    for value in values:
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and not re.fullmatch(r"[\w, -]*", item):
                yield {"class_path": item}
