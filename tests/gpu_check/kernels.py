"""The kernels' own tests, and their timings beside cuBLAS and PyTorch's flash attention."""

import subprocess
import sys
from xml.etree import ElementTree

_TIMINGS = ("benchmarks/triton_kernels.py", "matmul", "attention")


def run_tests(bench, workers):
    """Those in test_compile.py compile for other cards, and need none."""
    results = bench.logs / "junit.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--junitxml={results}", f"--basetemp={bench.shared / 'pytest'}"]
    if bench.tiny:
        command += ["tests/kernels/gpu/test_norm.py"]
    else:
        command += ["tests/kernels/gpu", "--ignore=tests/kernels/gpu/test_compile.py"]
        command += [f"--numprocesses={workers}", "--dist=worksteal"]
    code = subprocess.run(command).returncode
    suite = ElementTree.parse(results).find("testsuite")
    names = "tests", "failures", "errors", "skipped"
    total, failures, errors, skipped = (int(suite.get(name)) for name in names)
    passed = total - failures - errors - skipped
    counts = f"{passed} passed, {failures + errors} failed, {skipped} skipped"
    bench.check("the kernels' tests pass", code == 0 and passed, counts)


def compile_timed(bench):
    """Beside the other parts, so that the time alone on the card is not spent in the compiler."""
    code = subprocess.run(_timings(bench, "--no-timing")).returncode
    bench.check("at a 7B model's shapes, matmul and attention agree with PyTorch", code == 0)


def time_them(bench):
    with subprocess.Popen(_timings(bench), stdout=subprocess.PIPE, text=True) as program:
        for line in program.stdout:
            bench.output(line.rstrip())
    bench.check("every kernel was timed", program.returncode == 0)


def _timings(bench, *flags):
    return [sys.executable, "-u", *_TIMINGS, *flags, *["--tiny"] * bench.tiny]
