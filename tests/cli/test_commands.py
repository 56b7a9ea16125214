import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from numbn import __version__
from numbn._cli.terminal import Progress

from ..folding.checkpoints.models import SUFFIXES, save, state

FOLD = "fold model.npz -o out.npz --eps 1e-5 --pair conv1:bn1"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")


@pytest.fixture(autouse=True)
def model(tmp_path):
    return save(tmp_path / "model.npz", state(conv1=(4, 3, 3, 3), bn1=4, final=5))


def files():
    return sorted(path.name for path in Path().iterdir())


def in_new_process(prelude, command):
    code = f"{prelude}\nfrom numbn._cli import main\nraise SystemExit(main({command.split()}))"
    return subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)


def test_the_report_shows_what_was_folded_what_was_kept_and_which_model_fits(numbn):
    status, out, err = numbn(FOLD, "--no-keep-norms")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert "conv1 bn1 conv 1 previous 1e-05 added" in lines
    assert "Kept 1 norm:" in lines
    assert "final no pair names it" in lines
    assert "does not fit the unchanged model" in out
    assert "Keep any activation that is inside a norm" in out
    assert "The result fits the unchanged model" in numbn(FOLD, "--force").out


def test_guesses_from_names_do_not_fold_and_the_refusal_gives_the_ways_on(numbn):
    assert "Unsure of 1 pair" in numbn("plan model.npz --eps 1e-5 -o plan.json").out
    status, _, err = numbn("fold model.npz -o out.npz --plan plan.json")
    assert (status, files()) == (1, ["model.npz", "plan.json"])
    assert all(way in err for way in ("numbn.torch.plan", ".onnx", '"unsure"', "--trust-names"))

    plan = json.loads(Path("plan.json").read_text())
    Path("plan.json").write_text(json.dumps(plan | {"pairs": plan["unsure"]}))
    assert "Folded 1 norm" in numbn("fold model.npz -o out.npz --plan plan.json").out


def test_a_folder_is_answered_with_the_weights_file_in_it(numbn):
    Path("saved").mkdir()
    assert "saved: it is a folder, so name the model's file" in numbn("fold saved --dry-run").err
    for name in ("config.json", "model.safetensors"):
        Path("saved", name).touch()
    for command in ("fold saved -o out", "plan saved"):
        assert numbn(command).err.endswith(f"in it: {Path('saved', 'model.safetensors')}\n")


def test_the_version(numbn):
    assert numbn("--version") == (0, f"numbn {__version__}\n", "")


def test_quiet_leaves_only_errors_and_json(numbn, monkeypatch):
    monkeypatch.setattr(Progress, "_SECONDS_BETWEEN_LINES", 0)
    assert numbn(FOLD, "--quiet") == (0, "", "")
    assert "out.npz" in files()
    assert "use --force" in numbn(FOLD, "-q").err
    _, out, err = numbn(FOLD, "-q --json --force")
    assert (len(json.loads(out)["folded"]), err) == (1, "")


def test_a_plan_that_trusts_names_can_be_folded(numbn):
    out = numbn("plan model.npz --eps 1e-5 --trust-names -o plan.json").out
    assert "Suggested 1 pair" in out
    assert "no layer is named like it" in out
    assert (
        numbn("plan model.npz --eps 1e-5 --trust-names --json").out == Path("plan.json").read_text()
    )
    report = json.loads(numbn("fold model.npz -o out.npz --plan plan.json --json").out)
    assert [pair["layer"] for pair in report["folded"]] == ["conv1"]
    assert report["kept"] == {"final": "no pair names it"}


@pytest.mark.parametrize(
    "command", [FOLD, FOLD.replace("-o out.npz", ""), "plan model.npz --eps 0 -o p"]
)
def test_a_dry_run_writes_nothing(numbn, command):
    assert numbn(command, "--dry-run").status == 0
    assert files() == ["model.npz"]


def test_the_output_may_have_any_suffix_of_the_format(numbn):
    save(Path("model.pt"), state(conv1=(4, 3, 3, 3), bn1=4))
    assert numbn("fold model.pt -o out.PTH --eps 1e-5 --pair conv1:bn1").status == 0


@pytest.mark.parametrize("command", [FOLD, "plan model.npz --eps 1e-5 -o out.npz"])
def test_only_force_overwrites_and_never_the_input(numbn, command, model):
    before = model.read_bytes()
    Path("out.npz").write_text("old")
    assert "use --force" in numbn(command).err
    assert Path("out.npz").read_text() == "old"
    assert numbn(command, "--force").status == 0
    assert Path("out.npz").read_bytes() != b"old"

    Path("link.npz").hardlink_to(model)
    for name in ("model.npz", "link.npz"):
        assert "inputs are never changed" in numbn(command.replace("out.npz", name), "--force").err
    assert model.read_bytes() == before


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("", 2, "COMMAND"),
        ("plan model.npz", 2, "--eps is required"),
        (FOLD.replace("--eps 1e-5", ""), 2, "--eps is required"),
        (FOLD.replace("1e-5", "nan"), 2, "expected a number"),
        (FOLD.replace("-o out.npz", ""), 2, "name the output"),
        (FOLD.replace("out.npz", "out.h5"), 2, "must end in .npz"),
        (FOLD.replace("out.npz", "out"), 2, "must end in .npz"),
        ("fold model.npz -o out.npz", 2, "either --plan or --pair"),
        ("fold model.npz -o out.npz --plan p --eps 1", 2, 'in a plan, edit "eps"'),
        (FOLD + " --pair conv1", 2, "expected LAYER:NORM"),
        (FOLD + ":dense", 2, "KIND must be"),
        (FOLD + ":conv:0", 2, "GROUPS must be"),
        (FOLD + " --pair a:b", 1, "pair 2 (a:b): it matches nothing"),
        (FOLD + " --pair conv1:final", 1, "claimed twice"),
        (FOLD + " --framework flax", 1, "found no batch norm"),
        ("fold model.tflite -o out.tflite", 1, "model.tflite: unknown format"),
        ("plan model.onnx", 1, "graphs, which need no plan"),
        (FOLD.replace("model", "absent"), 1, "absent.npz: No such file"),
        (FOLD.replace("out.npz", "absent/out.npz"), 1, "no such folder"),
        ("fold model.npz -o out.npz --plan absent.json", 1, "absent.json: No such file"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(numbn, command, status, cause):
    result = numbn(command)
    assert (result.status, result.out) == (status, "")
    assert cause in result.err.splitlines()[-1]
    assert files() == ["model.npz"]


@pytest.mark.parametrize(
    ("package", "suffix", "extra"), [("h5py", "h5", "h5"), ("torch", "pt", "torch")]
)
def test_a_missing_package_names_its_extra(numbn, monkeypatch, package, suffix, extra):
    monkeypatch.setitem(sys.modules, package, None)
    Path(f"model.{suffix}").write_text("weights")
    status, _, err = numbn(f"plan model.{suffix} --eps 1e-5")
    assert status == 1
    assert f"pip install 'numbn[{extra}]'" in err


def test_names_cannot_steer_the_terminal(numbn, model):
    np.savez(model, **state(**{"\x1b[2Jconv": (4, 3, 1), "\x1b[2Jbn": 5}))
    for command in ("plan model.npz --eps 0", "fold model.npz --dry-run --eps 0 --pair *conv:*bn"):
        text = "".join(numbn(command)[1:])
        assert r"\x1b[2J" in text
        assert "\x1b" not in text


@pytest.mark.parametrize("width", [4, 5], ids=["fits", "misleads"])
def test_one_long_name_does_not_swell_the_output(numbn, width):
    modules = {
        f"{name}{n}": size for n in range(50) for name, size in [("conv", (4, 3, 1)), ("bn", 4)]
    }
    long = "0" + "x" * 50_000
    model = save(
        Path("m.safetensors"), state(**{f"{long}.conv": (4, 3, 1), f"{long}.bn": width} | modules)
    )
    for command in ("plan", "plan --json", "fold --dry-run --pair conv*:bn*"):
        status, out, _ = numbn(command, model, "--eps 0")
        assert status == 0
        assert len(out) < model.stat().st_size


def test_options_are_read_as_a_plan_is(numbn):
    assert numbn(FOLD + ":Conv --framework PyTorch").status == 0


@posix
def test_force_keeps_the_mode_of_the_output(numbn):
    Path("out.npz").touch(0o600)
    assert numbn(FOLD, "--force").status == 0
    assert Path("out.npz").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("command", ["", "plan", "fold"])
def test_help_has_examples(numbn, command):
    assert "examples:\n  numbn" in numbn(command, "--help").out


def test_progress_is_rewritten_on_a_terminal_and_rare_in_a_log(capsys, monkeypatch):
    clock = iter([0, 1, 3, 3, 4, 0])
    monkeypatch.setattr("numbn._cli.terminal.monotonic", lambda: next(clock))
    with Progress() as progress:
        for step in ("early", "late", "soon after"):
            progress(step)
    assert capsys.readouterr().err == "late\n"

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Progress() as progress:
        progress("reading")
        progress("fold")
    assert capsys.readouterr().err == "reading\rfold   \r    \r"


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_the_module_runs_without_numba_or_any_extra(numbn, suffix):
    save(Path(f"model{suffix}"), state(conv1=(4, 3, 3, 3), bn1=4))
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "numbn",
        *FOLD.replace(".npz", suffix).split(),
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"numba", "torch", "h5py", "onnx", "tensorboard"}


@posix
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_leaves_the_old_output(numbn, suffix, monkeypatch):
    import resource

    save(Path(f"model{suffix}"), state(conv1=(64, 64, 3, 3), bn1=64))
    Path(f"out{suffix}").write_text("old")
    before = files()
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit could cut such a file short
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        status, _, err = numbn(FOLD.replace(".npz", suffix), "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    *progress, message = err.splitlines()
    assert all(line.startswith(("reading ", "folding ", "writing ")) for line in progress)
    assert "could not be written" in message
    assert "File too large" in message
    assert (Path(f"out{suffix}").read_text(), files()) == ("old", before)


@posix
def test_a_kill_during_the_write_leaves_the_old_output(numbn):
    Path("out.npz").write_text("old")
    die_at_the_limit = """import resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"""
    assert in_new_process(die_at_the_limit, FOLD + " --force").returncode == -signal.SIGXFSZ
    assert Path("out.npz").read_text() == "old"
