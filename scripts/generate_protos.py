"""Generates core/epd/v1 from protos/, or with --check fails if that folder is out of date."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "core/epd/v1"


def generate(out: Path) -> Path:
    protos = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    outputs = [f"--{plugin}_out={out}" for plugin in ("python", "grpc_python")]
    outputs += [f"--{plugin}_out=quiet:{out}" for plugin in ("mypy", "mypy_grpc")]
    plugins_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos],
        env={**os.environ, "PATH": plugins_path},
        check=True,
    )
    package = out / "epd/v1"
    (package / "__init__.py").write_text('"""Generated from protos/epd/v1 by `make protos`."""\n')
    return package


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*.py*")}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fresh = generate(Path(scratch))
        if "--check" not in sys.argv:
            shutil.rmtree(TARGET, ignore_errors=True)
            shutil.copytree(fresh, TARGET)
        elif contents(fresh) != contents(TARGET):
            sys.exit("core/epd/v1 is out of date: run `make protos`")


if __name__ == "__main__":
    main()
