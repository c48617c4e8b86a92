"""Run a function of a config dataclass as a CLI command, with flags, `--config` files and one-line errors."""

import argparse
import signal
import sys
import threading
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field, field, fields, is_dataclass, make_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import tyro

from efficare.utils.errors import InputError, require

EXTRA_BY_MODULE = {
    "pyspark": "spark",
    "petastorm": "train",
    "fasttext": "train",
    "lightgbm": "train",
    "mlflow": "registry",
    "upath": "s3",
}


def run_command(
    name: str, commands: Mapping[str, type], action: Callable[[Any], object], arguments: Sequence[str]
) -> None:
    """Parse `arguments` and call `action`. `commands` maps every command to its config type, to validate --config."""
    try:
        with exit_on_signals():
            action(parse_config(name, commands, arguments))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in EXTRA_BY_MODULE:
            raise
        sys.exit(f"error: {error.name} is missing; run: pip install 'efficare[{EXTRA_BY_MODULE[error.name]}]'")
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to `SystemExit`, so that cleanup handlers remove staged patient data."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    candidates = (signal.SIGTERM, signal.SIGHUP) if is_main_thread else ()
    # Leave ignored signals unchanged, such as SIGHUP under nohup.
    signal_numbers = [number for number in candidates if signal.getsignal(number) == signal.SIG_DFL]

    def set_handler(handler: Any) -> None:
        for signal_number in signal_numbers:
            signal.signal(signal_number, handler)

    def exit_on_signal(signal_number: int, _: object) -> None:
        set_handler(signal.SIG_IGN)  # a second signal must not interrupt cleanup
        sys.exit(128 + signal_number)

    set_handler(exit_on_signal)
    try:
        yield
    finally:
        set_handler(signal.SIG_DFL)


def parse_config(name: str, commands: Mapping[str, type], arguments: Sequence[str]) -> Any:
    config_type = commands[name]
    config_parser = argparse.ArgumentParser(prog=f"efficare {name}", add_help=False, allow_abbrev=False)
    config_parser.add_argument("--config", type=Path)
    known_arguments, flags = config_parser.parse_known_args(arguments)
    config_fields = get_fields_by_flag(config_type)
    file_values = read_config_file(known_arguments.config, name, commands) if known_arguments.config else {}
    # A positional argument has no flag, so a config file sets its default.
    defaults = [
        (key, config_field.type, field(default=parse_value(config_field.type, file_values.pop(key))))
        for key, config_field in config_fields.items()
        if key in file_values and tyro.conf.Positional in get_args(config_field.type)
    ]
    if defaults:
        config_type = make_dataclass(config_type.__name__, defaults, bases=(config_type,), frozen=True, kw_only=True)
    return tyro.cli(
        config_type,
        prog=f"efficare {name}",
        args=[*format_flags(file_values), *merge_repeated_flags(flags, config_fields)],
        description=f"{commands[name].__doc__}\n\n--config FILE.toml sets flags from a file.",
        config=(tyro.conf.OmitArgPrefixes,),
    )


def get_fields_by_flag(config_type: Any) -> dict[str, Field]:
    """Map flag names, with underscores, to fields. A trailing underscore, as in `from_`, is not part of the flag."""
    result: dict[str, Field] = {}
    for config_field in fields(config_type):
        if is_dataclass(config_field.type):
            result |= get_fields_by_flag(config_field.type)
        else:
            result[config_field.name.rstrip("_")] = config_field
    return result


def is_list(annotation: Any) -> bool:
    return get_origin(annotation) is tuple or any(map(is_list, get_args(annotation)))


def parse_value(annotation: Any, value: object) -> Any:
    return tyro.cli(annotation, args=[str(value)])


def merge_repeated_flags(arguments: Sequence[str], config_fields: Mapping[str, Field]) -> list[str]:
    """Turn `--exclude a --exclude b` into `--exclude a b`. The parser would keep only the last occurrence."""
    groups: list[list[str]] = [[]]
    first_groups: dict[str, list[str]] = {}
    current = groups[0]
    for argument in arguments:
        if not argument.startswith("--"):
            current.append(argument)
            continue
        flag, _, value = argument.partition("=")
        key = flag.removeprefix("--").replace("-", "_")
        if key in first_groups:
            current = first_groups[key]
            current[:1] = current[0].split("=", 1)
            current += [value] if "=" in argument else []
            continue
        groups.append(current := [argument])
        if key in config_fields and is_list(config_fields[key].type):
            first_groups[key] = current
    return [argument for group in groups for argument in group]


def read_config_file(path: Path, command: str, commands: Mapping[str, type]) -> dict[str, Any]:
    """Return the TOML table for `command`, merged with the top-level keys that the command accepts."""
    try:
        config: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None
    top_level = {}
    for key, value in config.items():
        if isinstance(value, dict):
            require(key in commands, f"{path}: [{key}] is not a command; correct or remove it")
            continue
        field_name = key.replace("-", "_")
        accepting_commands = [name for name in commands if field_name in get_fields_by_flag(commands[name])]
        require(accepting_commands, f"{path}: no command has the flag --{key.replace('_', '-')}; correct or remove it")
        if command in accepting_commands:
            top_level[key] = value
    return {key.replace("-", "_"): value for key, value in (top_level | config.get(command, {})).items()}


def format_flags(config: Mapping[str, Any]) -> list[str]:
    flags = []
    for key, value in config.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            flags += [f"--{flag}", *map(str, value)]
        else:
            flags.append(f"--{flag}={value}")
    return flags
