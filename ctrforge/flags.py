"""Parses a command's flags and its config file, and lays out its --help."""

import argparse
import functools
import os
import re
import shlex
import typing
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn

from ctrforge.errors import SettingsError, UnknownFlagError, setting_suggestion
from ctrforge.io.config_file import parse_config, unique_keys
from ctrforge.io.ownership import stored_folder_of
from ctrforge.io.paths import local_path, read_text
from ctrforge.settings import REQUIRED, Option, is_sequence

GENERAL_GROUP = "General flags"
_REQUIRED_GROUP = "Required flags"
_OTHER_GROUP = "Other flags"
_CONFIG = Option(
    "config",
    str,
    help="a JSON or YAML file of settings; flags override it",
    group=GENERAL_GROUP,
    metavar="FILE",
)
_EXAMPLE_WIDTH = 76


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises SettingsError where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. See {self.prog} --help.")


def read_layers(
    options: Sequence[Option],
    argv: Sequence[str],
    prog: str,
    description: str = "",
    strict: bool = True,
    example: str = "",
    usage: str = "",
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parses a command line, and returns the values in its --config file and the values of its flags.

    Values are not converted to their types. Without `strict`, unknown names and --help are ignored.
    `description`, `example` and `usage` are for --help; see `Command`.
    """
    by_name = {option.name: option for option in [*options, _CONFIG] if not option.python_only}
    parser = _Parser(
        prog=prog,
        usage=f"{prog} {usage or _usage(by_name.values())}".replace("%", "%%"),
        description=description,
        epilog=f"Example:\n{_wrap_command_line(example)}" if example else None,
        formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        allow_abbrev=False,
        add_help=False,
    )
    for heading, members in _by_heading(by_name.values()).items():
        group = parser.add_argument_group(heading)
        for option in members:
            names = [f"-{option.short}", option.flag] if option.short else [option.flag]
            group.add_argument(*names, **_argparse_keywords(option))
        if strict and heading == GENERAL_GROUP:
            group.add_argument("-h", "--help", action="help", help="show this help and exit")

    parsed, unknown = parser.parse_known_args([_with_underscores(word) for word in argv])
    if strict and unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            parser.error(f"the value {word!r} belongs to no flag")
        near = setting_suggestion(word, [option.flag for option in by_name.values()])
        raise UnknownFlagError(f"there is no flag {word}.{near} See {prog} --help.")

    flags = vars(parsed)
    for name, words in flags.items():
        # 1 2 3, '1 2 3' and 1,2,3 are the same list, but a path or a column's name may hold spaces.
        if isinstance(words, list) and not _keeps_words(by_name[name]):
            flags[name] = " ".join(words)
    config_file = flags.pop("config", None)
    config = _read_config(config_file) if config_file is not None else {}
    known = [name for name in by_name if name != _CONFIG.name]
    for name in config:
        if strict and name not in known:
            near = setting_suggestion(name, known)
            raise SettingsError(f"{config_file}: there is no setting {name!r}.{near}")
        if name in known and by_name[name].metavar == "COLUMN" and _has_boolean(config[name]):
            raise SettingsError(
                f"{config_file}: `{name}` takes column names, but YAML reads yes, no, on and off as true or "
                "false. Put the name in quotes."
            )
    if strict and config_file is not None:
        _check_config_is_no_output(config_file, {**config, **flags})
    return config, flags


def _check_config_is_no_output(config_file: str, values: dict[str, Any]) -> None:
    """Refuses a config file that an output could replace. The command itself never learns of that input."""
    if found := stored_folder_of(local_path(config_file)):
        kind, folder = found
        raise SettingsError(
            f"--config {config_file} has the name of a file of the {kind} in {folder}, and would be lost "
            f"when that {kind} is replaced. Keep the config file under another name."
        )
    for name in ("output", "report", "result_file"):
        given = values.get(name)
        if given and isinstance(given, str) and _resolved(given) == _resolved(config_file):
            raise SettingsError(
                f"--{name} {given} is also the --config file, and would be lost. Write to another place."
            )


def _resolved(location: str) -> str:
    """A path without links. A URL stays as it is, because a dry run must not reach its bucket."""
    return location if location.startswith(("gs://", "bq://")) else os.path.realpath(local_path(location))


def _has_boolean(value: Any) -> bool:
    return any(isinstance(item, bool) for item in (value if isinstance(value, list) else [value]))


def _by_heading(options: Iterable[Option]) -> dict[str, list[Option]]:
    """Groups options for --help: the required ones first, the general ones last, the others in order."""
    groups: dict[str, list[Option]] = {_REQUIRED_GROUP: []}
    for option in options:
        heading = _REQUIRED_GROUP if option.default is REQUIRED else option.group or _OTHER_GROUP
        groups.setdefault(heading, []).append(option)
    groups[GENERAL_GROUP] = groups.pop(GENERAL_GROUP)
    return groups


def _usage(options: Iterable[Option]) -> str:
    """The part of a usage line after the command's name, which spells out only the required flags."""
    required = [f"{option.flag} {_metavar(option)}" for option in options if option.default is REQUIRED]
    return " ".join([*required, "[FLAG...]"])


def _wrap_command_line(command_line: str) -> str:
    """Indents a shell command, and breaks it before flags into lines that can still be pasted."""
    phrases: list[str] = []
    for word in shlex.split(command_line, posix=False):
        if word.startswith("-") or not phrases:
            phrases.append(word)
        else:
            phrases[-1] += f" {word}"
    lines = [f"  {phrases[0]}"]
    for phrase in phrases[1:]:
        if len(f"{lines[-1]} {phrase}") > _EXAMPLE_WIDTH:
            lines.append(f"      {phrase}")
        else:
            lines[-1] += f" {phrase}"
    return " \\\n".join(lines)


def _keeps_words(option: Option) -> bool:
    """Whether each word after the flag is one item of its list, as it is for the type `Sequence[Any]`."""
    return typing.get_args(option.value_type) == (Any,)


def _argparse_keywords(option: Option) -> dict[str, Any]:
    """The keyword arguments of `add_argument` for an option's flag."""
    keywords: dict[str, Any] = {
        "dest": option.name,
        "default": argparse.SUPPRESS,
        "metavar": _metavar(option),
        "help": (option.help + _default_note(option)).replace("%", "%%"),
    }
    if option.value_type is bool:
        keywords.update(nargs="?", const=True)
    elif is_sequence(option.value_type):
        adds_up = _keeps_words(option) and not option.last_flag_wins
        keywords.update(nargs="+", action="extend" if adds_up else "store")
    return keywords


def _metavar(option: Option) -> str:
    """What --help shows for a flag's value: its choices, its declared name, or a name for its type."""
    hint = option.value_type
    if hint is bool:
        return "true|false"
    if typing.get_origin(hint) is Literal:
        return "|".join(map(str, typing.get_args(hint)))
    if is_sequence(hint) and typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    return option.metavar or {int: "N", float: "X"}.get(hint, "VALUE")


def _default_note(option: Option) -> str:
    """The "(default: ...)" that ends a flag's help, unless there is no default or the help states it."""
    default = option.default
    if default in (REQUIRED, None, ()) or "(default" in option.help:
        return ""
    if isinstance(default, bool):
        default = str(default).lower()
    elif isinstance(default, tuple | list):
        default = " ".join(map(str, default))
    return f" (default: {default})"


def _with_underscores(word: str) -> str:
    """Respells `--max-iter` as `--max_iter`, and leaves a value after `=` as it is."""
    return re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word)


def _read_config(file: str) -> dict[str, Any]:
    config = read_mapping(file, "map settings to values, such as `lr: 0.001`")
    return unique_keys(((str(name).replace("-", "_"), value) for name, value in config.items()), file)


def read_mapping(file: str, expected: str) -> dict[Any, Any]:
    """Reads a JSON or YAML file that holds a mapping.

    `expected` completes the error message "FILE must ..." for a file that holds anything else.
    """
    config = parse_config(read_text(local_path(file), SettingsError), file)
    if not isinstance(config, dict):
        raise SettingsError(f"{file} must {expected}.")
    return config
