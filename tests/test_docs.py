"""Runs the `sh` and `python` blocks of the manual, and parses the commands of its `bash` blocks.

A `text` block is output of the block before it.
"""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import particlevit_jax
from launch import cli
from launch.commands.options import configured
from particlevit_jax.jets import sample

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/tutorials/*")),
]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [line[: line.index(">")] if ">" in line else line for line in lines if line]


def cut_short(command, small_study):
    if command[0] == "demo":
        return [*command, *small_study[2:], "--workers", 1]
    if command[0] == "study":
        return [*command, "--config.budget=4e10", "--config.targets=6e10", "--config.rounds=0"]
    if "--law" in command or ("--report" in command and command[0] == "plan"):
        return [*command, "--resamples", 20]
    trains = command[0] in ("train", "finetune")
    return (
        [*command, "--config.steps=20", "--config.data.validation_jets=256"] if trains else command
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, foretrain, small_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("docs", "examples"):
        shutil.copytree(ROOT / folder, folder)
    if page.name == "jets.md":  # A folder of that name stands in for all 210,000 embedded jets.
        jets = particlevit_jax.read_jets(sample.folder() / "val.npz").take(np.arange(0, 21_000, 10))
        Path("sample").mkdir()
        np.savez("sample/jets.npz", **sample.encode(jets, "abcdef"))
    said, trains = "", any(part in page.name for part in ("trainer", "tagger"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for language, block in blocks(page):
        if language == "text":  # Training was cut short, so its figures differ.
            shown, real = (re.sub(r"[\d.,]+", "0", t) if trains else t for t in (block, said))
            assert set(shown.splitlines()) - {"…"} <= set(real.splitlines()), said
        said = ""
        if language == "python":
            exec(block, {})
        for program, *command in commands(block) if language == "sh" else ():
            if program == "python":
                monkeypatch.setattr(sys, "argv", command)
                runpy.run_path(command[0], run_name="__main__")
            else:
                result = foretrain(*cut_short(command, small_study))
                assert (program, result.status) == ("foretrain", 0), (command, result.err)
                said += result.out + result.err
                assert page.name != "README.md" or "Warning" not in said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_need_data_or_a_cluster_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = [c for language, block in blocks(page) if language == "bash" for c in commands(block)]
    pending = [line[1:] for line in lines if line[0] == "foretrain"]
    while pending:
        arguments, command = pending.pop(), typer.main.get_command(cli.app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        options = command.make_context("foretrain", arguments)
        pending += [list(options.params["command"])] if "command" in options.params else []
        if options.params.get("config"):
            config = configured(options.params["config"], options.args, command.name == "study")
            assert config.is_locked or config.command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles}


def test_the_reference_is_that_of_the_source():
    for name, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]().items():
        assert (ROOT / "docs" / "reference" / name).read_text() == text, "Run docs/generate.py."
