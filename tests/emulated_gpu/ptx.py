"""Reading a kernel's PTX into the instructions that machine.c runs."""

import ctypes
import itertools
import re
from collections import Counter
from ctypes import POINTER, c_int, c_int64, c_uint64, c_void_p

from . import driver

_SPECIAL = "%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x"
_GARBAGE = 2**64 - 1  # in a register that nothing has written. As a float it is NaN
# Rounding to nearest is the only kind here, and the others speak of caches or of uniformity.
_IMPLIED = {"rn", "v2", "v4", "nc", "cg", "volatile", "uni", "aligned"}
_STEERING = "bra", "ret", "bar", "shfl"


class Instruction(ctypes.Structure):
    _fields_ = (
        ("execute", c_void_p),
        *((name, c_int) for name in ("guard", "is_negated", "count")),
        ("operands", c_int * 6),
        ("ends_run", c_int),
        ("offset", c_int64),
        ("executed", c_uint64),
    )


class Grid(ctypes.Structure):
    _fields_ = (
        ("program", POINTER(Instruction)),
        ("initial", POINTER(c_uint64)),
        ("allocations", POINTER(c_uint64)),
        *((name, c_int) for name in ("register_count", "allocation_count", "blocks", "threads")),
        *((name, c_int) for name in ("shared_size", "first_block", "failed_at")),
        ("message", ctypes.c_char * 200),
    )


class Fault(Exception):
    """A kernel did what a GPU does not allow. `status` is the error that CUDA has for it."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Kernel:
    """The one entry of some PTX. Anything in it that the emulator does not know is an error."""

    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        header, body = text[text.index(".entry") :].split("{", 1)
        parameters = re.findall(r"\.param \.[a-z](\d+) (?:\.\w+ \d* ?)*([\w$]+)\s*[,)]", header)
        self._parameter_sizes = [int(bits) // 8 for bits, _ in parameters]
        self._registers = {}
        self._initial = []
        for name in (*_SPECIAL, *(name for _, name in parameters)):
            self._add_register(name, _GARBAGE)
        self._declared = set(re.findall(r"[%\w]+", " ".join(re.findall(r"\.reg .*?;", body))))
        self._static_shared = self._place_shared_arrays(text)

        self.lines, labels = _statements(body)
        instructions = [self._instruction(line, labels) for line in self.lines]
        for target in labels.values():
            instructions[target - 1].ends_run = True
        self._program = (Instruction * len(instructions))(*instructions)
        self._launches = itertools.count()

    def _add_register(self, name, value):
        self._registers[name] = len(self._initial)
        self._initial.append(value % 2**64)

    def _place_shared_arrays(self, text):
        """Their names stand for their offsets. Returns the bytes before the dynamic ones."""
        arrays, used = re.findall(r"\.shared \.align \d+ \.b8 ([\w$]+)\[(\d*)\]", text), 0
        for name, size in sorted(arrays, key=lambda array: not array[1]):
            self._add_register(name, used)
            used += -(-int(size or 0) // 16) * 16
        return used

    def _register(self, operand):
        if operand not in self._registers:
            if re.fullmatch(r"0[fd][0-9A-F]{8,16}", operand):
                self._add_register(operand, int(operand[2:], 16))
            elif re.fullmatch(r"-?(0x\w+|\d+)U?", operand):
                self._add_register(operand, int(operand.rstrip("U"), 0))
            elif self._declared & {operand, operand.rstrip("0123456789")} or operand == "_":
                self._add_register(operand, _GARBAGE)
            else:
                raise NotImplementedError(f"the emulator does not know the operand {operand}")
        return self._registers[operand]

    def _instruction(self, line, labels):
        negation, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", line).groups()
        action, *modifiers = (word for word in opcode.split(".") if word not in _IMPLIED)
        action = {"barrier": "bar"}.get(action, action)
        operands, offset = re.findall(r"[^\s,{}]+", re.sub(r"\[.*\]", "", rest)), 0
        if address := re.search(r"\[([^+\]]+)\+?(.*)\]", rest):
            operands, offset = [address[1], *operands], int(address[2] or 0)
            if len(modifiers) == 1:  # a generic address
                modifiers = ["global", *modifiers]
        elif action == "bra":
            operands, offset = [], labels[rest]
        elif action == "mov" and "{" in rest and len(operands) == 3:
            action = "unpack" if rest.startswith("{") else "pack"

        execute = getattr(driver.library(), "_".join(["ptx", action, *modifiers]), None)
        if execute is None or ("param" in modifiers and offset):
            raise NotImplementedError(f"the emulator does not know the instruction `{line}`")
        return Instruction(
            execute=ctypes.cast(execute, c_void_p),
            guard=self._register(guard) if guard else -1,
            is_negated=bool(negation),
            count=len(operands),
            operands=tuple(map(self._register, operands)),
            ends_run=action in _STEERING,
            offset=offset,
        )

    def read_parameters(self, addresses):
        """The bits of each, from the table that a launch is given."""
        cells = (ctypes.string_at(addresses[at], n) for at, n in enumerate(self._parameter_sizes))
        return [int.from_bytes(cell, "little") for cell in cells]

    def run(self, blocks, threads, shared, parameters, allocations):
        """Execute a grid that may touch only `allocations`, which are pairs of start and size."""
        initial = (c_uint64 * len(self._initial))(*self._initial)
        initial[len(_SPECIAL) : len(_SPECIAL) + len(parameters)] = parameters
        bounds = (c_uint64 * (2 * len(allocations)))(*itertools.chain(*allocations))
        sizes = len(initial), len(allocations), blocks, threads, self._static_shared + shared
        grid = Grid(self._program, initial, bounds, *sizes, next(self._launches) % blocks)
        if status := driver.library().run_grid(ctypes.byref(grid)):
            raise Fault(status, f"{grid.message.decode()}, at `{self.lines[grid.failed_at]}`")

    def executed(self):
        """How many times a thread has executed each opcode, in all launches so far."""
        counts = Counter()
        for line, instruction in zip(self.lines, self._program, strict=True):
            counts[line.split()[line.startswith("@")]] += instruction.executed
        return counts


def _statements(body):
    """The instructions, each on one line, and the position of each label among them."""
    lines, labels = [], {}
    for statement in re.split(r";|(?<=:)\n", body):
        statement = " ".join(statement.split()).lstrip("{} ")
        if statement.endswith(":"):
            labels[statement[:-1]] = len(lines)
        elif statement and not statement.startswith("."):
            lines.append(statement)
    return lines, labels
