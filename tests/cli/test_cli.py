import inspect
import json
import subprocess
import sys

import pytest
import tiny
from typer.main import get_command

import fewpatch
from fewpatch.cli import main
from fewpatch.cli.commands import app
from fewpatch.cli.options import parse_assignments

TINY = ["--init", "random", "--backbone", "test_resnet", "--set", "encoder.input_px=[16, 64]"]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


def test_help_loads_no_heavy_library():
    code = "import sys, fewpatch.cli\ntry: fewpatch.cli.main(['--help'])\nfinally: print(sorted(sys.modules))"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "pretrain" in shown
    assert not [name for name in ("torch", "numpy", "pandas", "rich", "pydantic") if f"'{name}'" in shown]


def test_every_option_reaches_its_function_with_the_same_default():
    commands = dict(get_command(app).commands)
    commands |= {f"verdict_{name}": command for name, command in commands.pop("verdict").commands.items()}
    commands["manage_cache"] = commands.pop("cache")
    gathered = {"tissue", "unannotated", "annotation_offset", "max_per_class", "executor", "jobs", "slurm", "set"}
    for name, command in commands.items():
        parameters = inspect.signature(getattr(fewpatch, name)).parameters
        for option in command.params:
            if option.name not in gathered and not option.required:
                assert str(parameters[option.name].default) == str(option.default), (name, option.name)
            assert option.name in parameters or option.name in gathered, (name, option.name)


def test_settings_are_typed_where_they_can_be():
    given = ["a.b=3", "c=[1, 2]", "d=false", "e=resnet18", "time=01:30:00", "f=x=y"]
    assert parse_assignments(given) == {
        "a.b": 3,
        "c": [1, 2],
        "d": False,
        "e": "resnet18",
        "time": "01:30:00",
        "f": "x=y",
    }


@pytest.mark.slow
def test_the_main_job_in_a_folder_with_spaces_and_accents(tmp_path, capsys):
    home = tmp_path / "étude à part"
    (folder, sheet), model = tiny.write_patches(home / "données"), home / "modèle"
    code, out, _ = run(capsys, "train", sheet, "-o", model, "--mpp", 0.5, *TINY)
    assert code == 0 and "cross-validated by slide" in out.splitlines()[-1]
    assert run(capsys, "evaluate", model, folder, "-o", home / "e", "--mpp", 0.5)[0] == 0
    assert json.loads((home / "e" / "metrics.json").read_bytes())["accuracy"] > 0.9

    (folder / "pink" / "0.png").write_bytes(b"not a picture")
    code, out, err = run(capsys, "train", folder, "-o", model, *TINY)
    assert (code, out) == (2, "") and err.startswith("error: ") and "0.png" in err and "Traceback" not in err
    assert run(capsys, "predict", model, folder, "-o", home / "p", "--mpp", 0.5)[0] == 1
    assert len((home / "p" / "patches.csv").read_text(encoding="utf-8").splitlines()) == 1 + 23


@pytest.mark.slow
def test_a_full_disk_keeps_the_old_model(tmp_path, capsys, monkeypatch):
    folder, model = tiny.write_patches(tmp_path / "data")[0], tmp_path / "model"
    run(capsys, "train", folder, "-o", model, *TINY)
    before = model.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    code, _, err = run(capsys, "train", folder, "-o", model, "--seed", 1, *TINY)
    assert code == 1 and "No space left on device. Free some space" in err
    assert model.read_bytes() == before and not list(tmp_path.glob(".partial*"))


def test_the_cache_can_be_cleared(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path))
    tiny.trained_model(tmp_path)
    assert fewpatch.manage_cache().size_bytes > 0
    assert run(capsys, "cache", "--clear")[0] == 0
    assert fewpatch.manage_cache().size_bytes == 0 and (tmp_path / "model.safetensors").exists()
