"""Compiles the CPU kernels: as hatchling's build hook, or in place with `python hatch_build.py`.

`CC` names the compiler, and `CFLAGS` adds to its flags.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).parent / "kernels" / "epd_kernels" / "cpu"
LIBRARY = "_native.abi3.so"

PLAIN_SOURCES = ("module", "operations", "pack", "threads")
DOT_SOURCES = ("integer_linear", "table")
VECTOR_SOURCES = (
    "product_spans",
    "product_dense",
    "attention",
    "linear",
    "routing",
    "activate",
    "conv",
    "delta",
    "penalise",
    "sample",
    "logprobs",
    "norm",
    "rope",
    *DOT_SOURCES,
)

FLAGS = ("-std=gnu11", "-O3", "-Wall", "-fPIC", "-fvisibility=hidden", "-pthread")
# Or an edit anywhere in a file can slow its inner loops by several percent.
TUNING_FLAGS = ("-falign-loops=32",)
# These follow CFLAGS, because the bits depend on them.
EXACT_FLAGS = ("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno")

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")
# The instruction set that adds a dot product of bytes to each other one, and its flag.
_DOT_PRODUCTS = {
    "avx512": ("avx512_vnni", "-mavx512vnni"),
    "avx2": ("avx_vnni", "-mavxvnni"),
    "neon": ("neon_dot", "-march=armv8.2-a+dotprod"),
}


def instruction_sets(compiler: list[str]) -> dict[str, tuple[str, ...]]:
    """The instruction sets of the compiler's target, and the flags that enable them."""
    macros = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull]).split()
    if "__x86_64__" in macros:
        return {"avx512": _AVX512, "avx2": _AVX2, "portable": ()}
    if "__aarch64__" in macros:
        return {"neon": (), "portable": ()}
    return {"portable": ()}


def build(library: Path) -> None:
    """Compile to `library`, and replace it atomically: running processes may have it mapped."""
    compiler = [
        *shlex.split(os.environ.get("CC") or _default_compiler()),
        *FLAGS,
        *TUNING_FLAGS,
        *shlex.split(os.environ.get("CFLAGS", "")),
    ]
    if sys.platform == "darwin":
        compiler.append("-mmacosx-version-min=11.0")
    units = _units(compiler)
    with tempfile.TemporaryDirectory(dir=library.parent, prefix=".build-") as folder:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        commands = [
            [*compiler, *EXACT_FLAGS, *flags, "-c", f"{PACKAGE}/csrc/{source}.c", "-o", output]
            for (source, flags), output in zip(units, objects, strict=True)
        ]
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            list(executor.map(_run, commands))
        shared = ["-shared"]
        if sys.platform == "darwin":
            shared = ["-bundle", "-undefined", "dynamic_lookup"]
        linked = Path(folder, LIBRARY)
        _run([*compiler, *shared, *objects, "-lm", "-o", str(linked)])
        linked.replace(library)


def _units(compiler: list[str]) -> list[tuple[str, list[str]]]:
    """Each source with its flags, once for each instruction set that it is compiled for."""
    units, plain_flags = [], ["-I", sysconfig.get_path("include")]
    for name, enabling in instruction_sets(compiler).items():
        flags = [f"-DISA={name}", f"-DISA_{name.upper()}", *enabling]
        units += [(source, flags) for source in VECTOR_SOURCES]
        dot, dot_flag = _DOT_PRODUCTS.get(name, ("", ""))
        if dot and _accepts(compiler, dot_flag):
            units += [(source, [*flags, f"-DDOT={dot}", dot_flag]) for source in DOT_SOURCES]
            plain_flags.append(f"-DWITH_{dot.upper()}")
    return units + [(source, plain_flags) for source in PLAIN_SOURCES]


def _accepts(compiler: list[str], flag: str) -> bool:
    """gcc before 11 and clang before 12 do not know AVX-VNNI, and can build all the rest."""
    command = [*compiler, flag, "-E", "-x", "c", os.devnull]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _default_compiler() -> str:
    return next((name for name in ("cc", "gcc", "clang") if shutil.which(name)), "cc")


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _platform_tag() -> str:
    if sys.platform == "darwin":  # Python may be a universal build, which the extension is not
        return f"macosx_11_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


class CpuKernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    _staging: tempfile.TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = PACKAGE / LIBRARY
        if version != "editable":
            self._staging = tempfile.TemporaryDirectory()
            library = Path(self._staging.name, LIBRARY)
        try:
            build(library)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(
                f"Building without the CPU kernels, so epd will be slow and not bit-exact on a "
                f"CPU. They need gcc or clang, and Python's headers: {error}"
            )
            return
        if version != "editable":
            build_data["force_include"][str(library)] = f"epd_kernels/cpu/{LIBRARY}"
            build_data["pure_python"] = False
            build_data["tag"] = f"cp311-abi3-{_platform_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._staging:
            self._staging.cleanup()


if __name__ == "__main__":
    build(PACKAGE / LIBRARY)
