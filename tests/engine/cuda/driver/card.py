"""What a card would see of each launch, and whether it could run it."""

import contextlib
import ctypes
import functools
import inspect
import re
from types import SimpleNamespace

from numba.cuda import types

from numbn._engine.cuda import hardware
from numbn._engine.cuda.signatures import leaves
from numbn._engine.cuda.tiling import Tiling

from . import stand_in

_DECLARED = {"u64": ctypes.c_int64, "f32": ctypes.c_float, "f64": ctypes.c_double}
_ITEMSIZE_OF_KIND = 2, 2, 4, 8, 0, 0
_sources = {}  # by their kernels' names
_compiled = hardware.compiled


def noting_sources(source):
    _sources[_compiled(source).entry_name] = source
    return _compiled(source)


@functools.cache
def _declared(source):
    text = _compiled(source).library.get_asm_str()
    return [_DECLARED[kind] for kind in re.findall(r"^\t\.param \.(\w+) ", text, re.MULTILINE)]


def _arguments(source, parameters):
    """Read as the PTX declares them, and named as the kernel's source does."""
    values = [kind.from_address(parameters[at]).value for at, kind in enumerate(_declared(source))]
    assert len(values) == len(leaves(source.arguments))
    flat, named = iter(values), {}
    for name, kind in zip(
        inspect.signature(source.function).parameters, source.arguments, strict=True
    ):
        members = [next(flat) for _ in leaves([kind])]
        named[name] = members if isinstance(kind, types.BaseTuple) else members[0]
    if "tiling" in named:
        named["tiling"] = Tiling(*named["tiling"])
    return SimpleNamespace(**named)


def _per_channel(addresses, kinds, channels):
    sizes = [_ITEMSIZE_OF_KIND[kinds >> 3 * at & 7] for at in range(len(addresses))]
    return [(at, channels * size, size) for at, size in zip(addresses, sizes, strict=True) if size]


def _accesses(seen):
    """Each address that a launch would use, with its bytes and the alignment that it needs."""
    given, fixed = seen.arguments, inspect.getclosurevars(seen.source.function).nonlocals
    if seen.stage == "rearrange":
        sizes = [kind.dtype.bitwidth // 8 for kind in seen.source.arguments[-2:]]
        sides = (given.target, given.target_strides), (given.origin, given.origin_strides)
        for (address, strides), size in zip(sides, [sizes[0], fixed["itemsize"]], strict=True):
            reaches = [(n - 1) * step * size for n, step in zip(given.shape, strides, strict=True)]
            yield address + sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + size, size
        return

    length, columns, _, across, chunk = given.tiling
    chunks, spare = divmod(seen.blocks, -(-columns // across))
    assert not spare
    assert chunks * chunk >= length
    row = 8 * len(fixed["fields"])
    if seen.stage == "solve":
        size = seen.source.arguments[2].dtype.bitwidth // 8
        assert seen.shared >= seen.threads // 32 * across * row
        yield given.partials, length * columns * row, 8
        yield given.coefficients, columns * len(fixed["coefficient_fields"]) * size, size
        yield from _per_channel(given.given, given.given_kinds, columns)
        yield from _per_channel(given.results, given.result_kinds, columns)
        return

    size = seen.source.arguments[3].dtype.dtype.bitwidth // 8
    pack, slots = fixed["width"] * size, len(fixed["slots"])
    for address in filter(None, [*given.inputs, *getattr(given, "outputs", ())]):
        yield address, length * columns * pack, pack
    if fixed["is_masked"]:
        yield given.flags, length * columns * fixed["width"] // given.channels, 1
    if seen.stage == "map":
        yield given.table, given.channels * len(fixed["fields"]) * max(size, 4), max(size, 4)
    else:
        assert seen.shared >= seen.threads // 32 * across * slots * row
        yield given.partials, chunks * columns * slots * row, 8
        yield from _per_channel(given.arrays, given.kinds, given.channels)


def _inspected(launch):
    source = _sources[launch.name.decode()]
    seen = SimpleNamespace(
        source=source,
        stage=source.name.split("_")[0],
        blocks=launch.grid[0],
        threads=launch.block[0],
        target=launch.target,
        shared=launch.shared,
        device=launch.device,
        stream=launch.stream,
        arguments=_arguments(source, launch.parameters),
    )
    assert (*launch.grid[1:], *launch.block[1:]) == (1, 1, 1, 1)
    assert seen.threads % 32 == 0, "a shuffle names all the threads of a warp"
    assert seen.threads <= 256, "more might not get 255 registers each"
    for address, nbytes, alignment in _accesses(seen):
        if nbytes:
            block = stand_in.block_at(address)
            assert block, f"{source.name} would use memory that is not allocated"
            assert address + nbytes <= block.start + block.size, f"{source.name} would overrun"
            assert block.device == seen.device, f"{source.name} would use another device's memory"
            assert address % alignment == 0, f"{source.name} would make a misaligned access"
    return seen


@contextlib.contextmanager
def launches():
    """A list of those made meanwhile. Leaving raises the first fault that any would have had."""
    found, faults = [], []

    def inspect_one(launch):
        try:
            found.append(_inspected(launch.contents))
        except Exception as fault:  # which cannot pass through the driver
            faults.append(fault)
        return 0

    with stand_in.watching("launch", inspect_one):
        yield found
    if faults:
        raise faults[0]


@contextlib.contextmanager
def calls():
    """The names of the driver's functions that are called meanwhile."""
    names = []
    with stand_in.watching("call", lambda name: names.append(name.decode())):
        yield names
