"""What a real decoder launches. The kernels do not run."""

import pytest
import torch

from epd.models.networks.layer import DecoderInputs, LayerCache
from epd.models.networks.loader import Loader
from epd.models.networks.weights import Weights
from epd.models.registry import open_model
from epd_kernels.ops import PagedBatch, StateBatch
from tests.kernels.gpu.rig import TritonKernels
from tests.support import families, gemma4

launch = pytest.importorskip("epd_kernels.triton.launch")


class Recorder(launch.Launcher):
    def __init__(self):
        super().__init__(torch.device("cpu"), capability=90, multiprocessors=132)
        self.names = []

    def run(self, kernel, grid, *args, **options):
        self.names.append(kernel.__name__)


@pytest.mark.parametrize(
    ("make", "shapes"), [(families.qwen3, 1), (families.opt, 1), (gemma4.gemma4, 2)]
)
def test_each_pass_plans_attention_once_for_each_shape_of_layer(make, shapes, tmp_path):
    model, recorder = open_model(str(make(tmp_path))), Recorder()
    kernels = TritonKernels(recorder.device, torch.float16, exact=True, launcher=recorder)
    load = Loader(Weights(model.checkpoint.weight_files), kernels)
    decoder, config = model.load_decoder(load, 16), model.language
    zero, starts = torch.zeros(1, dtype=torch.int32), torch.arange(2, dtype=torch.int32)
    batch = PagedBatch(starts, zero + 1, zero[None], 1, 16)
    pools = [torch.empty(1, 2, c.kv_heads, 16, c.head_dim).half() for c in config.caches]
    caches = [LayerCache(pool, zero, batch) for pool in pools]
    step = DecoderInputs(zero, zero[None], caches, StateBatch(starts, zero - 1, zero - 1), ())

    for _ in range(2):  # the same objects again, as when a graph is captured after its warm-up
        recorder.names.clear()
        decoder.forward(step)
        assert recorder.names.count("paged_attention_kernel") == len(config.layers) > shapes
        assert recorder.names.count("plan_kernel") == shapes
