"""Reads options from a config file, then from flags."""

import argparse
import json
import re
import typing
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from ctrforge.errors import SettingsError, UnknownFlagError, suggestion
from ctrforge.io.paths import local_path, read_text
from ctrforge.settings import REQUIRED, Option, is_sequence

_CONFIG = Option("config", str, help="a JSON or YAML file of settings; flags override it")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. See {self.prog} --help.")


def read_layers(
    options: Sequence[Option], argv: Sequence[str], prog: str, description: str = "", strict: bool = True
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config file's values and the flags', unconverted. Without `strict`, others are skipped."""
    by_name = {option.name: option for option in [*options, _CONFIG] if not option.python_only}
    parser = _Parser(prog=prog, description=description, allow_abbrev=False, add_help=strict)
    for option in by_name.values():
        _add_flag(parser, option)
    parsed, unknown = parser.parse_known_args([_with_underscores(word) for word in argv])
    if strict and unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            parser.error(f"the value {word!r} belongs to no flag")
        near = suggestion(word, [option.flag for option in by_name.values()])
        raise UnknownFlagError(f"there is no flag {word}.{near} See {prog} --help.")

    flags = vars(parsed)
    for name, words in flags.items():
        # 1 2 3, '1 2 3' and 1,2,3 are the same list, but a list of paths is taken word for word.
        if isinstance(words, list) and not _lists_paths(by_name[name]):
            flags[name] = " ".join(words)
    config_file = flags.pop("config", None)
    config = _read_config(config_file) if config_file is not None else {}
    for name in config:
        if strict and (name not in by_name or name == _CONFIG.name):
            raise SettingsError(f"{config_file}: there is no setting {name!r}.{suggestion(name, by_name)}")
    return config, flags


def _lists_paths(option: Option) -> bool:
    return typing.get_args(option.value_type) == (Any,)


def _add_flag(parser: argparse.ArgumentParser, option: Option) -> None:
    details: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(option.value_type, "VALUE")}
    if option.value_type is bool:
        details.update(nargs="?", const=True, metavar="true|false")
    elif is_sequence(option.value_type):
        details.update(nargs="+", action="extend" if _lists_paths(option) else "store")
    elif typing.get_origin(option.value_type) is Literal:
        details.update(metavar="|".join(map(str, typing.get_args(option.value_type))))
    if option.default is REQUIRED:
        note = " (required)"
    else:
        note = (
            ""
            if option.default in (None, ()) or "(default" in option.help
            else f" (default: {option.default})"
        )
    names = [f"-{option.short}", option.flag] if option.short else [option.flag]
    text = (option.help + note).replace("%", "%%")
    parser.add_argument(*names, dest=option.name, default=argparse.SUPPRESS, help=text, **details)


def _with_underscores(word: str) -> str:
    return re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word)


def _read_config(file: str) -> dict[str, Any]:
    config = read_mapping(file, "map settings to values, such as `lr: 0.001`")
    return {str(name).replace("-", "_"): value for name, value in config.items()}


def read_mapping(file: str, expected: str) -> dict[Any, Any]:
    """A JSON or YAML file's content. `expected` ends the sentence "The file must ..."."""
    text = read_text(local_path(file), SettingsError)
    try:
        config = json.loads(text)  # first, because YAML refuses JSON that is indented with tabs
    except json.JSONDecodeError:
        import yaml  # here, so that the engine and its benchmarks run without it

        try:
            config = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError) as error:
            cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
            raise SettingsError(f"{file} is neither JSON nor YAML: {cause}") from None
    if not isinstance(config, dict):
        raise SettingsError(f"{file} must {expected}.")
    return config
