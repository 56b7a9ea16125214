"""Generated modules compute the same after `convert(fuse=True)`, with `recompute()` or without.

NUMBN_RANDOM_MODULES sets how many are compared.
"""

import contextlib
import importlib.util
import os

import torch
from torch.testing import assert_close

import numbn.torch as nbt

from .random_modules import source_of

COUNT = int(os.environ.get("NUMBN_RANDOM_MODULES", "300"))


def model_class(seed, folder):
    (path := folder / f"module{seed}.py").write_text(source_of(seed))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model


def outcome(kind, seed, prepare, context):
    """Return two steps' outputs and gradients and the final state, and then the model."""
    torch.manual_seed(seed)
    model = kind().double().train(seed % 3 > 0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5 if "var" in name else -1.5, 1.5)
    prepare(model).change()
    x, found = torch.randn(5, 4, 3, dtype=torch.float64, requires_grad=True), []
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    for is_second_order in (False, True):
        with context():
            y = model(x)
        options = {"materialize_grads": True, "create_graph": is_second_order}
        found += [y, *(first := torch.autograd.grad(y.sin().sum(), leaves, **options))]
    found += torch.autograd.grad((first[0] * x).sin().sum(), leaves, materialize_grads=True)
    with torch.no_grad():
        found += [model(x), *model.state_dict().values()]
    return torch.cat([each.detach().double().flatten() for each in found]), model


def test_generated_modules_match_the_stock_model(tmp_path):
    seed = compared = fused = 0
    while compared < COUNT:
        kind = model_class(seed := seed + 1, tmp_path)
        try:
            expected, _ = outcome(kind, seed, lambda model: model, contextlib.nullcontext)
        except RuntimeError as error:  # PyTorch refuses this program
            assert "inplace" in str(error) or "require grad" in str(error)  # noqa: PT017
            continue
        for context in (contextlib.nullcontext, nbt.recompute):
            try:
                found, model = outcome(kind, seed, lambda m: nbt.convert(m, fuse=True), context)
                assert_close(found, expected, rtol=1e-7, atol=1e-9 * expected.abs().max().item())
            except Exception as error:
                error.add_note(f"seed {seed}, in {context.__name__}:\n{source_of(seed)}")
                raise
        compared += 1
        own = (row for row in nbt.report(model) if row.name in ("bn0", "bns.0", "bns.1"))
        fused += any(row.activation for row in own)
    assert fused > COUNT / 4
