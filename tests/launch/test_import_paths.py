"""The wheel's stub imports what the launcher does. `python3 -I` in the C locale stands in for it."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from draftline.launch.import_paths import pythons_with_our_paths


def write_module(folder, name):
    folder.mkdir(exist_ok=True)
    (file := folder / f"{name}.py").touch()
    return file


def files_of(scratch, *modules):
    (folder,) = pythons_with_our_paths(scratch)
    code = "import os, sys; [os.write(1, os.fsencode(__import__(name).__file__) + b':') for name in sys.argv[1:]]"
    command = [folder / "python3", "-I", "-X", "utf8=0", "-c", code, *modules]
    output = subprocess.check_output(command, env=os.environ | {"LC_ALL": "C"}, cwd="/")
    return [Path(os.fsdecode(file)) for file in output.split(b":")[:-1]]


def test_pythonpath_comes_first_and_in_its_order(tmp_path, monkeypatch):
    first, second = tmp_path / "l'été-模块", tmp_path / "relative"
    files = [write_module(first, "twice"), write_module(second, "yaml")]
    write_module(second, "twice")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{first}:relative")

    assert files_of(tmp_path, "twice", "yaml", "pytest") == [*files, Path(pytest.__file__)]


def test_the_users_packages_and_their_pth_files(tmp_path, monkeypatch):
    users, editable = tmp_path / "user", tmp_path / "editable"
    files = [write_module(users, "installed"), write_module(editable, "edited")]
    (users / "edited.pth").write_text(str(editable))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(site, "USER_SITE", str(users))
    assert pythons_with_our_paths(tmp_path) == ()

    monkeypatch.setattr(sys, "path", [str(users), *sys.path])

    assert files_of(tmp_path, "installed", "edited", "pytest") == [*files, Path(pytest.__file__)]
