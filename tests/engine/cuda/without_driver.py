"""Enough of a driver for numba-cuda to compile and launch for an sm_90 card that is absent."""

from types import SimpleNamespace

from numba.cuda import codegen, dispatcher

CAPABILITY = (9, 0)


def pretend(monkeypatch):
    """Returns the list that launches are recorded in."""
    device = SimpleNamespace(compute_capability=CAPABILITY, id=0)
    context = SimpleNamespace(device=device)
    launches = []
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: device)
    monkeypatch.setattr(codegen, "devices", SimpleNamespace(get_context=lambda: context))
    monkeypatch.setattr(codegen.JITCUDACodegen, "magic_tuple", lambda _: "no driver")
    monkeypatch.setattr(dispatcher._Kernel, "bind", lambda _: None)
    monkeypatch.setattr(
        codegen.CUDACodeLibrary, "get_cufunc", lambda library: SimpleNamespace(kernel=library)
    )
    monkeypatch.setattr(dispatcher, "launch", lambda *arguments: launches.append(arguments))
    return launches


def ptx_of(kernel):
    (overload,) = kernel.overloads.values()
    return overload.library.get_asm_str()
