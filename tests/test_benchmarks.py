"""asv imports every module of the benchmarks, where there is no framework and no `tests`."""

from .processes import run_python


def test_each_module_imports_without_frameworks():
    run_python(
        "import importlib, pkgutil, sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'jax', 'keras', 'numba_cuda', 'tests']))\n"
        "for module in pkgutil.iter_modules(['benchmarks']):\n"
        "    importlib.import_module(f'benchmarks.{module.name}')\n"
    )
