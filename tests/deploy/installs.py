"""Installs epd as a user does, but borrows the test environment's third-party packages."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from tests.deploy.tools import ROOT, output_of


def copy_build_context(folder):
    """What .dockerignore lets into the image's build, as it is in the working tree."""
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    ignored = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    """Returns the new environment's `bin`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    python = folder / "bin/python"
    # A folder named in a .pth file is searched, but its own .pth files are not read: so the
    # editable install stays out of sight.
    borrowed = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    output_of(python, "-m", "pip", "install", *options, "--no-cache-dir", requirement, cwd=folder)
    return python.parent


def build_wheel(source, folder):
    """By way of the source archive, so that it too must be whole."""
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    [wheel] = folder.glob("*.whl")
    return wheel
