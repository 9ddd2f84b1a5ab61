"""The docs' commands, code, TOML and links. The tutorial is run, with the tiny network in place of downloads."""

import contextlib
import re
import shlex
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import tiny
from command_line import LOOPBACK, succeed, watch_sockets
from typer.main import get_command

import fewpatch
from fewpatch.cli.commands import app
from fewpatch.commands import demo, train
from fewpatch.studies.plan import load_plan

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text(encoding="utf-8")) if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def commands(text):
    """The arguments of each line that runs fewpatch, up to a comment, a pipe or a redirection."""
    lines = re.findall(r"(?:^|&& |-m |=\S+ )fewpatch +(.*?)(?: +(?:[|>]|&&) .*)?$", text.replace("\\\n", " "), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def parse(arguments, partial):
    """Raise on an unknown command, option or value, and unless `partial` on a missing one. Nothing is run."""
    command = get_command(app)
    if arguments[0] == "COMMAND" or {"--help", "--version"} & set(arguments):
        return
    while hasattr(command, "commands") and arguments:
        command, arguments = command.commands[arguments[0]], arguments[1:]
    try:
        command.make_context("fewpatch", arguments)
    except Exception as error:
        if not (partial and type(error).__name__ in ("MissingParameter", "NoArgsIsHelpError")):
            raise


@each_page
def test_commands_parse(page):
    for arguments in commands("\n".join(blocks(page, "sh", "bash", "console", ""))):
        parse(arguments, partial=False)
    for arguments in commands("\n".join(re.findall(r"`(fewpatch [^`]+)`", prose(page).replace('`"fewpatch', "`")))):
        parse(arguments, partial=True)


@pytest.mark.parametrize("line", ["trian a -o b", "train a -o b --epochs 3", "train a", "export m --to x -o d"])
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises(Exception):  # noqa: B017 - typer keeps its parser's exceptions private
        parse(*commands(f"fewpatch {line}  # a comment"), partial=False)


@each_page
def test_toml_is_a_plan_or_a_recipe_and_python_compiles(page, tmp_path):
    for code in blocks(page, "toml"):
        (tmp_path / "shown.toml").write_text(code, encoding="utf-8")
        (load_plan if "methods" in tomllib.loads(code) else fewpatch.load_recipe)(tmp_path / "shown.toml", {})
    for code in blocks(page, "python"):
        compile(code, page.name, "exec")
        assert all(hasattr(fewpatch, name) for name in re.findall(r"\bfewpatch\.(\w+)\(", code))


@each_page
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_command_and_public_name():
    text = prose(ROOT / "docs" / "reference.md")
    assert [name for name in get_command(app).commands if f"`fewpatch {name}" not in text] == []
    assert [name for name in fewpatch.__all__ if not re.search(rf"[`=]{name}[`(]", text)] == []


@pytest.mark.slow
def test_the_demo_and_the_tutorial_run_with_no_connection(tmp_path, monkeypatch):
    resolve_recipe, pretrain, page = train.resolve_recipe, demo.pretrain, ROOT / "docs" / "tutorial.md"

    def tiny_recipe(recipe, changes, init, **options):
        return resolve_recipe(recipe if init else tiny.recipe(recipe), changes, init=init, **options)

    monkeypatch.setattr(train, "resolve_recipe", tiny_recipe)
    monkeypatch.setattr(demo, "pretrain", lambda *paths, **options: pretrain(*paths, **options | {"steps": 2}))
    names = {}
    with contextlib.chdir(tmp_path), watch_sockets() as hosts:
        for arguments in commands("\n".join(blocks(page, "sh"))):
            succeed(*arguments)
            if arguments[0] == "suggest":  # the reader fills in the table
                pd.read_csv("next.csv", dtype=str).assign(label="tumour").to_csv("next.csv", index=False)
        exec("\n".join(blocks(page, "python")), names)
    assert set(hosts) <= LOOPBACK
    for path in re.findall(r"`([\w/-]+\.(?:html|csv|png))`", prose(page)):
        assert (tmp_path / path).exists() or (tmp_path / "fewpatch-demo" / path).exists(), path
    assert "generated, not real" in (tmp_path / "fewpatch-demo/heatmaps/report.html").read_text(encoding="utf-8")
    assert (tmp_path / "python/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()
    outlined = fewpatch.load(tmp_path / "fewpatch-demo/slides/training", size_px=96)
    assert (
        sum(fewpatch.load_model(tmp_path / "improved.safetensors").provenance["labels"].values()) == len(outlined) + 12
    )
    assert len(pd.read_csv(tmp_path / "verdicts/verdicts.csv")) == 4 and len(names["tumour"]) > 20
