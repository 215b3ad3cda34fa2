"""The wheel's stub runs Python in isolated mode, which skips PYTHONPATH and the packages of `pip install --user`."""

import os
import site
import sys
import sysconfig
import venv
from pathlib import Path


def pythons_with_our_paths(scratch: Path) -> tuple[Path, ...]:
    """If this Python has such paths: the `bin` of an empty environment whose `.pth` file lists all, in their order."""
    given = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    users = site.getusersitepackages()
    if not given and users not in sys.path:
        return ()
    sites = [folder for folder in sys.path if folder in (users, *site.getsitepackages())]
    lines = [f"import os, sys; sys.path.insert(0, {_expression_for(folder)})\n" for folder in reversed(given)]
    lines += [f"import os, site; site.addsitedir({_expression_for(folder)})\n" for folder in sites]
    venv.create(environment := scratch / "python", symlinks=True)
    Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}), "paths.pth").write_text("".join(lines))
    return (environment / "bin",)


def _expression_for(folder: str) -> str:
    """From bytes, since the stub takes file names for ASCII."""
    return f"os.fsdecode({bytes(Path(folder).absolute())!r})"
