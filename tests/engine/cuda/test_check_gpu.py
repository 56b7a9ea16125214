"""benchmarks.check_gpu, with small programs in the place of its parts."""

import sys

import pytest

from benchmarks import check_gpu

from ...processes import ROOT

PROGRAMS = {
    "good": "print('all well')",
    "bad": "raise SystemExit('a compile failed')",
    "slow": "import signal, time; signal.signal(2, signal.SIG_IGN); print('begun'); time.sleep(99)",
}


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command, and gives its status and its report."""
    parts = {name: check_gpu.Part("", (sys.executable, "-c", c)) for name, c in PROGRAMS.items()}
    parts["absent"] = check_gpu.Part("", (str(tmp_path / "no-such-program"),))
    monkeypatch.setattr(check_gpu, "PARTS", parts)
    monkeypatch.setattr(check_gpu, "describe_machine", lambda: "# numbn on Some Card\n")

    def run(*parts):
        report = tmp_path / "new folder" / "report.md"
        monkeypatch.setattr("sys.argv", ["check_gpu", *parts, "--report", str(report)])
        return check_gpu.main(), report.read_text("utf-8")

    return run


def test_a_part_that_fails_does_not_end_the_run(check):
    status, report = check("bad", "absent", "good")
    assert status == 1
    for said in ("a compile failed", "bad failed", "absent could not start", "good passed"):
        assert said in report


def test_separate_commands_add_to_one_report(check):
    check("bad")
    status, report = check("good")
    assert status == 0
    assert report.index("a compile failed") < report.index("all well")


def test_a_part_that_runs_out_of_time_is_stopped_and_its_output_kept(check, monkeypatch):
    monkeypatch.setattr(check_gpu, "_SECONDS", 2)
    monkeypatch.setattr(check_gpu, "_GRACE", 0.1)
    status, report = check("slow")
    assert status == 1
    assert report.endswith("begun\n```\n\nslow ran out of time\n")


def test_the_parts_name_tests_that_exist():
    words = {word for part in check_gpu.PARTS.values() for word in part.command}
    paths = [ROOT / word for word in words if word.startswith("tests/")]
    assert paths
    assert all(path.exists() for path in paths)
