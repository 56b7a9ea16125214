"""The tables of benchmarks.gpu_tables, with small CPU tensors and a made-up clock for a card."""

import functools

import pytest

from ...devices import EMULATING

if EMULATING:
    pytest.skip("runs no CUDA kernel", allow_module_level=True)
torch = pytest.importorskip("torch")

from benchmarks import gpu, gpu_fused, gpu_tables  # noqa: E402
from benchmarks.grid import Shape  # noqa: E402


@pytest.fixture
def printed(monkeypatch, capsys):
    """Runs the command for one table, and gives what it printed."""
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

    def run(table):
        monkeypatch.setattr("sys.argv", ["gpu_tables", table, "float32"])
        gpu_tables.main()
        return capsys.readouterr().out

    return run


@pytest.mark.huge
@pytest.mark.parametrize(
    ("table", "row"), [("plain", "second order"), ("fused", "masked"), ("model", "ResNet-18")]
)
def test_each_table_has_its_rows(printed, table, row):
    assert f"| {row} " in printed(table)


def test_a_wrong_result_is_reported_in_place_of_a_time(printed, monkeypatch):
    monkeypatch.setattr("numbn.batch_norm_forward", lambda x, *_, **__: (x, None))
    monkeypatch.setattr("numbn.batch_norm_backward", lambda *_, **__: None)
    with pytest.raises(ArithmeticError, match="relu on small in float32 is off by"):
        printed("fused")
