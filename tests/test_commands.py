import sys
from pathlib import Path

import pytest

from efficare.cli import COMMANDS
from efficare.cli.command import parse_config
from tests.support.commands import get_error_message, read_directory, run_command, run_subprocess
from tests.support.processes import REPOSITORY


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, "--help")
    assert "--config" in capsys.readouterr().out


def get_loaded_modules(modules):
    return set(
        run_subprocess(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)", cwd=REPOSITORY).split()
    )


def test_cli_import_loads_no_heavy_library():
    assert not get_loaded_modules("efficare.cli") & {"numpy", "torch", "pyarrow", "pyspark", "mlflow"}


def test_command_line_flags_override_config_file(tmp_path):
    (tmp_path / "settings.toml").write_text("seed = 4\n[synth]\npatients = 3\ngzip = false\n")
    run_command("synth", "--config", tmp_path / "settings.toml", "--out", tmp_path / "from_file", "--patients", 5)
    run_command("synth", "--out", tmp_path / "from_flags", "--patients", 5, "--seed", 4, "--no-gzip")
    assert read_directory(tmp_path / "from_file") == read_directory(tmp_path / "from_flags")


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["train", "--dataset", "nowhere"], "efficare build"),
        (["build", "--input", "nowhere"], "efficare synth"),
        (["train", "--epochs", 0], "--epochs must be at least 1"),
    ],
)
def test_error_message_suggests_fix(arguments, hint):
    assert hint in get_error_message(*arguments)


def test_top_level_config_key_applies_to_commands_that_accept_it(train, small, tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text(f"seed = 4\ndataset = '{small}'\n")
    run_command("evaluate", "--config", config, "--model", train(small) / "model", "--out", tmp_path)
    assert (tmp_path / "metrics.json").exists()
    config.write_text("sead = 4\n")
    assert "no command has the flag --sead" in get_error_message("evaluate", "--config", config)


def parse_arguments(command, *arguments):
    commands = {name: config_type for name, (config_type, _) in COMMANDS.items()}
    return parse_config(command, commands, list(map(str, arguments)))


def test_repeated_list_flag_accumulates_values_and_overrides_config(tmp_path):
    (tmp_path / "settings.toml").write_text("exclude = ['x']")
    flags = ["--exclude=a b", "--epochs", 1, "--exclude", "c", "d", "--epochs", 2, "--exclude=e"]
    config = parse_arguments("train", "--config", tmp_path / "settings.toml", *flags)
    assert (config.exclude, config.epochs) == (("a b", "c", "d", "e"), 2)


def test_config_file_sets_positional_argument(tmp_path):
    (tmp_path / "settings.toml").write_text("input = 'export'\n[download]\nname = 'eicu-demo'")
    flags = ["--config", tmp_path / "settings.toml"]
    assert parse_arguments("inspect", *flags).input == parse_arguments("build", *flags).input == Path("export")
    assert parse_arguments("inspect", "other", *flags).input == Path("other")
    assert parse_arguments("download", *flags).name == "eicu-demo"


def test_promote_and_embed_do_not_import_torch():
    assert "torch" not in get_loaded_modules("efficare.artifacts.bundle, trainer.embeddings")
