"""The emulator runs a correct kernel, and fails one that a GPU would not run safely."""

import numpy as np
import pytest
from numba import cuda

from ....emulated_gpu import ptx
from ....processes import run_python

THREADS = 64


def run(kernel, values):
    array = cuda.to_device(np.asarray(values, np.float32))
    cuda.jit(kernel)[1, THREADS](array)
    return array.copy_to_host()


def reverse(array):
    shared, thread = cuda.shared.array(THREADS, np.float32), cuda.threadIdx.x
    shared[thread] = array[thread]
    cuda.syncthreads()
    array[thread] = shared[THREADS - 1 - thread]


def read_past_the_end(array):
    array[cuda.threadIdx.x] = array[cuda.threadIdx.x + 1]


def skip_a_barrier(array):
    if cuda.threadIdx.x < 40:
        cuda.syncthreads()
    array[cuda.threadIdx.x] = 0


def forget_a_barrier(array):
    shared, thread = cuda.shared.array(THREADS, np.float32), cuda.threadIdx.x
    shared[thread] = array[thread]
    array[thread] = shared[THREADS - 1 - thread]


def use_an_unknown_instruction(array):
    array[cuda.threadIdx.x] = cuda.brev(np.uint32(cuda.threadIdx.x))


@pytest.mark.filterwarnings("ignore:.*Grid size 1")
def test_threads_meet_at_a_barrier():
    assert run(reverse, range(THREADS)).tolist() == [*reversed(range(THREADS))]


@pytest.mark.filterwarnings("ignore:.*Grid size 1")
@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (read_past_the_end, "is outside the kernel's arrays"),
        (skip_a_barrier, "thread 40 skips a barrier"),
        (forget_a_barrier, "two threads race"),
        (use_an_unknown_instruction, "does not know the instruction `brev.b32"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_faulty_kernel_fails_and_the_reason_is_told(kernel, complaint, capsys):
    with pytest.raises(Exception, match="CUDA_ERROR"):
        run(kernel, range(THREADS))
    assert complaint in capsys.readouterr().err


def run_ptx(body, threads=32):
    """Each thread's %r1 after `body`, in which %r0 is its number and %rd0 an array's address."""
    text = f"""
        .entry sample(.param .u64 out) {{ .reg .b32 %r<3>; .reg .b64 %rd<2>; .reg .pred %p<1>;
        mov.u32 %r0, %tid.x; ld.param.u64 %rd0, [out]; {body}
        mad.wide.u32 %rd1, %r0, 4, %rd0; st.global.u32 [%rd1], %r1; ret; }}
    """
    out = np.zeros(threads, np.uint32)
    ptx.Kernel(text).run(1, threads, 0, [out.ctypes.data], [(out.ctypes.data, out.nbytes)])
    return out.tolist()


def test_a_thread_whose_partner_is_past_the_warp_keeps_its_own_value():
    assert run_ptx("shfl.sync.down.b32 %r1, %r0, 4, 31, -1;") == [*range(4, 32), *range(28, 32)]


def test_every_warp_learns_of_one_threads_vote():
    vote = "setp.eq.u32 %p0, %r0, {}; bar.red.or.pred %p0, 0, %p0; selp.u32 %r1, 1, 0, %p0;"
    assert run_ptx(vote.format(40), 64) == [1] * 64
    assert run_ptx(vote.format(64), 64) == [0] * 64


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("ld.global.u32 %r1, [%rd0+2];", "misaligned"),
        ("setp.lt.u32 %p0, %r0, 9; @%p0 shfl.sync.down.b32 %r1, %r0, 1, 31, -1;", "skip a shuffle"),
        ("again:\n bra again;", "never comes to a barrier"),
    ],
)
def test_other_faults(body, complaint):
    with pytest.raises(ptx.Fault, match=complaint):
        run_ptx(body)


def test_a_script_runs_with_its_arguments_on_the_chosen_architecture(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys; from numba import cuda\n"
        "print(*sys.argv[1:], *cuda.get_current_device().compute_capability)"
    )
    command = ["--sm", "80", str(script), "--flag", "word"]
    code = f"import runpy, sys; sys.argv[1:] = {command}; runpy.run_module('tests.emulated_gpu')"
    assert run_python(code) == "--flag word 8 0\n"
