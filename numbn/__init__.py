"""Batch normalization in Numba, and exact folding of it into weights.

The functions and the layer take NumPy arrays, PyTorch tensors and GPU arrays, and return the same
kind. Autograd does not see them. `@njit` code can call the functions. Every name is imported on
first use, so a program that only folds never imports Numba.

Rules for every call
--------------------
- **Channels.** `channel_axis` gives the axes that are kept: an int or a tuple, negative or not,
  adjacent or not, or `()` for one channel. The channel shape is their sizes, in x's order.
- **None** is 1 for gamma, and 0 for beta and cotangents. Nothing is allocated or read for it.
- **Types.** x is float16, bfloat16 (`ml_dtypes`), float32 or float64, in the CPU's byte order.
  Full-size arrays have x's type, and per-channel ones any of the four. Per-channel gradients are
  float64 if any argument is, and otherwise float32.
- **Memory order.** Any strides work, and results have x's order. A large NumPy result is an aligned
  view of an array of its own, so it cannot be resized in place.
- **Copies.** There is none of full size if x is contiguous in some order in which the channel axes
  are adjacent. On the CPU an input's rows may also lie apart, as in a slice of a concatenation. Any
  other input is first rearranged into an output, or where none is free into a temporary. A second
  order through a curved activation has one temporary more.
- **`out`** may be the input that it replaces. Any other overlap is refused.
- **One value per channel** gives beta, with a `RuntimeWarning`. A constant channel gives beta too,
  even with `eps=0`.
- **An empty batch**, or one with no valid position, gives zero parameter gradients and leaves the
  running statistics alone.
- **NaN or inf** stays in its channel. Under a mask it changes nothing.
- **Bad arguments** get a `TypeError` or `ValueError` that names them, before anything is written.
  `momentum=` is refused, since frameworks disagree on its meaning.
- **Repeatability.** One kind of CPU gives the same bits at any thread count, unless only some
  threads flush subnormal numbers to zero, as after `torch.set_flush_denormal`.

Accuracy
--------
Errors are relative to the largest value of a result, against a float64 reference.

| x | Error | Tested for means, at unit variance, up to | Range of a batch's √(var + eps) |
|---|---|---|---|
| float32 | under 2e-6 | 1e6 | 1e-36 to 1e36 |
| float64 | under 1e-12 | 1e12 | 1e-145 to 1e150 |
| float16, bfloat16 | one unit in the last place | 20 | as float32 |

Outside that range a channel's results are NaN, never a finite wrong value. In the 16-bit types, a
second order through a curved activation is within two units.

Full-size results of the types below float64 are computed in float32. So a gradient that is itself
the small remainder of a cancellation has fewer right digits. That happens with two or three values
a channel, or where gy is proportional to y.

The activations use numbn's own `exp`, within 2e-7 of its value in float32 and 4e-16 in float64, and
its own `erf`, within 4e-7 and 3e-15.

Threads and compilation
-----------------------
Large inputs run on Numba's threads, and follow `NUMBA_NUM_THREADS` and `numba.set_num_threads`.
Tensors follow `torch.set_num_threads`, up to `NUMBA_NUM_THREADS`. Calls release the GIL, and are
safe from several Python threads on every threading layer. On the workqueue layer, though, Numba
aborts if your own parallel code runs in another thread at the same time.

A process forked from one that had used these threads, or had loaded GNU OpenMP, computes on one
thread, since threads do not survive a fork. Spawned processes use them all.

A call compiles the loops that it lacks, and says so if standard error is a terminal. Later
processes find them in Numba's cache, and a damaged file there is compiled again. Where no folder is
writable, each process compiles; `NUMBA_CACHE_DIR` names another folder. `NUMBA_DISABLE_JIT=1` is
refused, since the loops cannot run as Python.

In `@njit` code
---------------
The functions take the same arguments there, and give the same bits, also with `cache=True` and
inside a `prange`. `Stats` and `Moments` pass in and out. The differences are these:

- Arrays are float32 or float64. An activation's name must be a constant, and `ghost` is refused.
- A wrong type is a `TypingError`, and a wrong shape a `ValueError` that names the argument.
- One value per channel gives no warning.
- A result is typed as C-contiguous if x is. An array that is not dense in x's order is copied.
- On the workqueue layer, calls use one thread.
- Your function takes the kernels in, so each call in it adds some seconds to its compilation. Use
  `cache=True`. The cached function keeps the kernels of the numbn that it was compiled with.

On a GPU
--------
| Arrays | Stream | Outputs and workspace come from |
|---|---|---|
| PyTorch's | The device's current one | PyTorch's caching allocator |
| CuPy's | The device's current one | CuPy's memory pool |
| Numba's | The one that they are bound to, or the default | Numba's memory manager |

- All arrays of a call belong to one library and one device. The exception is a Numba array that is
  bound to no stream, which may accompany an x of any library on its device. Any other mix, a NumPy
  gamma included, is a `TypeError` that names both arguments.
- Numba pools no memory: each output calls the driver, and freeing it may wait for the device. Use
  PyTorch or CuPy where that matters, and in a CUDA graph. With Numba's arrays, each stream and
  thread keeps its workspace.
- Managed arrays and their slices count as Numba's. After `cuda.close()` new arrays work, and old
  ones are refused.
- A kernel's first use on a device checks it against the CPU, which waits for the device, and so
  cannot be inside a graph capture. If it fails, the call raises `RuntimeError` and writes nothing.
- An array that is not dense in the order of the work costs one more launch, to copy it.
- The bounds above hold, with one exception, since blocks sum narrower types in float32. `Stats`
  and `Moments` then hold about float32's digits of the variance. A per-channel gradient is a sum of
  m terms, and its error is under 2e-6 of the largest such gradient or of √m times a typical term,
  whichever is more. The second decides only where the sums of all channels cancel.
- Equal arrays with the same strides and alignment give the same bits, since the order of each sum
  is fixed, and the grid does not depend on the card. They are not the CPU's bits.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._functional import (
        batch_norm,
        batch_norm_backward,
        batch_norm_double_backward,
        batch_norm_forward,
        fixed_batch_norm,
        fixed_batch_norm_backward,
        fixed_batch_norm_double_backward,
        moments,
    )
    from ._layer import BatchNorm
    from ._results import (
        FixedGradients,
        FixedSecondOrderGradients,
        Gradients,
        Moments,
        SecondOrderGradients,
        Stats,
    )

__version__ = "0.2.0"
__all__ = [
    "BatchNorm",
    "FixedGradients",
    "FixedSecondOrderGradients",
    "Gradients",
    "Moments",
    "SecondOrderGradients",
    "Stats",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_double_backward",
    "batch_norm_forward",
    "fixed_batch_norm",
    "fixed_batch_norm_backward",
    "fixed_batch_norm_double_backward",
    "moments",
]


def __getattr__(name: str) -> Any:
    if name in ("fold", "graph", "torch"):
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("._jit", __name__)  # which lets `@njit` code call the functions
    home = "._layer" if name == "BatchNorm" else "._functional"
    value = globals()[name] = getattr(importlib.import_module(home, __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
