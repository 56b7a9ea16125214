"""asv imports every module of the benchmarks, in an environment that has no framework."""

from .processes import run_python


def test_each_module_imports_without_frameworks():
    run_python(
        "import importlib, pkgutil, sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'jax', 'keras', 'tensorflow', 'numba_cuda']))\n"
        "for module in pkgutil.iter_modules(['benchmarks']):\n"
        "    importlib.import_module(f'benchmarks.{module.name}')\n"
    )
