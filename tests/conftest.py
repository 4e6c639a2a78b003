import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported, which transformers may bring about.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Several tests run at once, and a tiny model gains nothing from a second thread.
os.environ.setdefault("EPD_THREADS", "1")
torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")

from epd.device.cpu import CpuDevice  # noqa: E402
from epd.settings import DeviceSettings  # noqa: E402
from tests.support import checkpoints  # noqa: E402
from tests.support.hooks import Gate  # noqa: E402
from tests.support.stack import Fleet  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Tests here start processes, download a model or run Triton's interpreter: `make quick` skips them.
SLOW = (
    *("api", "bench/test_bench.py", "bench/test_scripts.py", "cli/test_serve.py", "deploy"),
    *("cli/test_json_logs.py", "cli/test_supervision.py"),
    *("dry_run/test_estimate.py", "dry_run/test_serving.py", "dry_run/test_transfer.py"),
    *("dry_run/test_adapters.py", "models/test_lora.py"),
    "dry_run/test_card_tiers.py",
    *("core/fleet/test_directory.py", "gateway/listener", "gateway/page"),
    *("kernels/gpu", "real", "stack", "transport"),
    *("models/test_families.py", "models/test_media_requests.py", "models/test_verify.py"),
    *("dry_run/test_ranks.py", "models/test_ranks.py"),
    *("release/test_bits.py", "release/test_stored.py", "test_gpu_check.py"),
    *("gateway/media/test_memory.py", "gateway/media/test_pages.py"),
)

# These files start first, so that none is left to run alone at the end.
LONGEST = (
    *(
        "test_families.py",
        "test_neighbours.py",
        "test_smolvlm.py",
        "test_compile.py",
        "test_recovery.py",
        "test_overload.py",
    ),
    *("test_installed.py", "test_gpu_check.py", "test_chaos.py", "test_serve.py"),
    *("test_exactness.py", "test_media_requests.py", "test_smolvlm2.py"),
    *("test_nixl.py", "test_fan_out.py", "test_membership.py", "test_reuse.py"),
    *("test_tensor_parallel.py", "test_roles.py", "test_upgrade.py", "test_scored_bits.py"),
    *("test_docling.py", "test_extraction.py"),
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that run in this process")


def pytest_ignore_collect(collection_path, config):
    slow = (Path(__file__).parent / name for name in SLOW)
    return (config.getoption("quick") and collection_path in slow) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    order = {name: rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))
    if config.getoption("quick"):
        items[:] = [item for item in items if "new_fleet" not in item.fixturenames]


@pytest.fixture(scope="session", autouse=True)
def private_config_folder(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return checkpoints.idefics3(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def cold(tiny_vlm):
    """Answers a request alone, on the tiny model, with nothing cached or proposed."""
    plainly = {"enable_prefix_caching": False, "speculation": False}
    with Fleet(tiny_vlm).with_workers("epd", **plainly) as fleet:
        yield fleet.cold


@pytest.fixture(scope="session")
def _shared_fleet(tiny_vlm):
    with Fleet(tiny_vlm).with_workers("e/p/d", allowed_media_domains="127.0.0.1") as fleet:
        yield fleet


@pytest.fixture
def fleet(_shared_fleet):
    """The default topology with empty caches, for a test that harms no worker."""
    _shared_fleet.reset()
    yield _shared_fleet
    _shared_fleet.assert_drains()


@pytest.fixture
def new_fleet(tiny_vlm):
    """Makes fleets that end with the test: `new_fleet("e/p/d", some_flag=1)`."""
    fleets = []

    def make(topology="e/p/d", model=tiny_vlm, redis=True, **flags):
        fleets.append(Fleet(model, redis=redis))
        return fleets[-1].with_workers(topology, **flags)

    yield make
    for fleet in fleets:
        fleet.close()


@pytest.fixture
def new_gate(tmp_path_factory):
    return lambda: Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def background():
    """Runs a call in a thread and returns its future."""
    threads = ThreadPoolExecutor(64)
    yield threads.submit
    threads.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="session")
def cpu():
    return CpuDevice(DeviceSettings(threads=1))
