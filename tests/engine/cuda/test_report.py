"""benchmarks.check_gpu, with small CPU tensors and a made-up clock in the place of a card."""

import functools

import pytest

from ...devices import SIMULATING

if SIMULATING:
    pytest.skip("runs no CUDA kernel", allow_module_level=True)
torch = pytest.importorskip("torch")

from benchmarks import check_gpu, gpu, gpu_fused  # noqa: E402
from benchmarks.grid import Shape  # noqa: E402


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command for one table, and gives its status and its report."""
    small = {"small": Shape((4, 3, 5, 6))}
    for name, value in {"SHAPES": small, "LARGE": small, "GRID": {}, "has_gpu": lambda: 1}.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(gpu, "_seconds", lambda call, _: (call(), 1e-3)[1])
    monkeypatch.setattr(gpu, "_ROUNDS", 1)
    monkeypatch.setattr(gpu_fused, "SHAPES", ["small"])
    for module, name, options in [
        (gpu, "measure", {}),
        (gpu_fused, "measure_fusion", {}),
        (gpu_fused, "measure_model", {"shape": (4, 3, 64, 64)}),
    ]:
        on_cpu = functools.partial(getattr(module, name), device="cpu", **options)
        monkeypatch.setattr(module, name, on_cpu)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some Card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))

    def run(table):
        report = tmp_path / "report.md"
        options = "--no-tests", "--dtypes", "float32", "--tables", table, "--report", str(report)
        monkeypatch.setattr("sys.argv", ["check_gpu", *options])
        return check_gpu.main(), report.read_text("utf-8")

    return run


@pytest.mark.huge
@pytest.mark.parametrize(
    ("table", "row"), [("plain", "second order"), ("fused", "masked"), ("model", "ResNet-18")]
)
def test_the_report_has_the_card_and_the_table(check, table, row):
    status, report = check(table)
    assert status == 0, report
    assert report.startswith("# numbn on Some Card\n\nsm_90, numba ")
    assert f"| {row} " in report


def test_a_wrong_result_is_reported_in_place_of_a_time(check, monkeypatch):
    monkeypatch.setattr("numbn.batch_norm_forward", lambda x, *_, **__: (x, None))
    monkeypatch.setattr("numbn.batch_norm_backward", lambda *_, **__: None)
    status, report = check("fused")
    assert status == 1
    assert "ArithmeticError: relu on small in float32 is off by" in report
