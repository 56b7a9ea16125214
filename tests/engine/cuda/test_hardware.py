"""What only a real card can show: streams, contexts, and that the host never waits."""

import numpy as np
import pytest

import numbn

from ...devices import GPUS
from ...reference import Reference
from ..support import assert_close
from .manual import check_examples

if not any(gpu.name == "gpu_torch" for gpu in GPUS):
    pytest.skip("needs a GPU, and PyTorch built for it", allow_module_level=True)

import torch

SHAPE = (16, 8, 1024)


def assert_normalizes(y, x):
    assert_close(y.cpu().numpy(), Reference(x.cpu().numpy(), None, (1,), 1e-5).forward())


def test_gpu_work_queues_behind_the_current_stream_while_the_host_goes_on():
    x, later = torch.zeros(SHAPE, device="cuda"), torch.randn(SHAPE, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        numbn.batch_norm(x)  # compiles, and fills the stream's memory pool
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)
        x.copy_(later)
        y = numbn.batch_norm(x)
        assert not stream.query()
    stream.synchronize()
    assert_normalizes(y, later)


def test_gpu_streams_do_not_share_a_workspace():
    inputs = [offset + torch.randn(SHAPE, device="cuda") for offset in range(8)]
    streams, outputs = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for x, stream in list(zip(inputs, streams, strict=True)) * 4:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            outputs.append((numbn.batch_norm(x), x))
    torch.cuda.synchronize()
    for y, x in outputs:
        assert_normalizes(y, x)


def test_a_gpu_call_can_be_captured_in_a_graph():
    x = torch.randn(SHAPE, device="cuda")
    numbn.batch_norm(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = numbn.batch_norm(x)
    x.normal_()
    graph.replay()
    assert_normalizes(y, x)


def test_the_gpu_manuals_examples_run():
    pytest.importorskip("cupy")
    check_examples()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_gpu_is_used_and_the_current_one_stays_current():
    x = torch.randn(SHAPE, device="cuda:1")
    y = numbn.batch_norm(x)
    assert (y.device, torch.cuda.current_device()) == (x.device, 0)
    assert_normalizes(y, x)
    with pytest.raises(TypeError, match=r"on cuda:0, but x is .* on cuda:1"):
        numbn.batch_norm(x, torch.from_numpy(np.ones(8, np.float32)).cuda())
