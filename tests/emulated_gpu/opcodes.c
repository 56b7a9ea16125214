// The PTX instructions that the emulator knows. `add.s64` is the function ptx_add_s64, and an
// opcode without a function here is an error. Floats round to nearest, as the host's do.

#include <math.h>
#include <string.h>

#include "machine.h"

#define REGISTER(position) warp->registers[instruction->operands[position]]
#define FOR_WARP(name) void ptx_##name(Warp *warp, const Instruction *instruction, Lanes lanes)

// A statement for each thread, in which the operands are named as in the specification.
#define OPCODE(name, ...) FOR_WARP(name) { \
    Value *ds = REGISTER(0), *as = REGISTER(1), *bs = REGISTER(2), *cs = REGISTER(3); \
    EACH_LANE(lanes) { Value *d = ds + lane, a = as[lane], b = bs[lane], c = cs[lane]; __VA_ARGS__; } }

#define BITS(family) family(16) family(32) family(64)

// Integers. Signed ones wrap, which is why their arithmetic is done unsigned.

#define INTEGER(t, n) \
    OPCODE(add_##t, d->u##n = a.u##n + b.u##n) \
    OPCODE(sub_##t, d->u##n = a.u##n - b.u##n) \
    OPCODE(mul_lo_##t, d->u##n = a.u64 * b.u64) \
    OPCODE(mad_lo_##t, d->u##n = a.u64 * b.u64 + c.u64) \
    OPCODE(mul_hi_##t, d->t = (unsigned __int128)a.t * (unsigned __int128)b.t >> n) \
    OPCODE(div_##t, d->t = b.t ? a.t / b.t : -1) \
    OPCODE(rem_##t, d->t = b.t ? a.t % b.t : -1) \
    OPCODE(min_##t, d->t = a.t < b.t ? a.t : b.t) \
    OPCODE(max_##t, d->t = a.t > b.t ? a.t : b.t) \
    OPCODE(shr_##t, d->t = b.u32 < n ? a.t >> b.u32 : -(a.t < 0)) \
    OPCODE(setp_ne_##t, d->pred = a.t != b.t) \
    ORDERED(t)
#define ORDERED(t) \
    OPCODE(setp_eq_##t, d->pred = a.t == b.t) \
    OPCODE(setp_lt_##t, d->pred = a.t < b.t) \
    OPCODE(setp_le_##t, d->pred = a.t <= b.t) \
    OPCODE(setp_gt_##t, d->pred = a.t > b.t) \
    OPCODE(setp_ge_##t, d->pred = a.t >= b.t) \
    MOVES(t)
#define MOVES(t) OPCODE(mov_##t, *d = a) OPCODE(selp_##t, *d = c.pred ? a : b)
#define INTEGERS(n) INTEGER(s##n, n) INTEGER(u##n, n) \
    OPCODE(neg_s##n, d->u##n = -a.u##n) \
    OPCODE(abs_s##n, d->u##n = a.s##n < 0 ? -a.u##n : a.u##n)
BITS(INTEGERS)

#define WIDE(t, wide) \
    OPCODE(mul_wide_##t, d->wide = (wide)a.t * b.t) \
    OPCODE(mad_wide_##t, d->wide = (u64)((wide)a.t * b.t) + c.wide)
WIDE(s16, s32) WIDE(u16, u32) WIDE(s32, s64) WIDE(u32, u64)

// Bits

#define LOGIC(t) \
    OPCODE(and_##t, d->t = a.t & b.t) OPCODE(or_##t, d->t = a.t | b.t) OPCODE(xor_##t, d->t = a.t ^ b.t)
#define UNTYPED(n) LOGIC(b##n) MOVES(b##n) \
    OPCODE(not_b##n, d->b##n = ~a.b##n) \
    OPCODE(shl_b##n, d->b##n = b.u32 < n ? a.u64 << b.u32 : 0) \
    OPCODE(shr_b##n, d->b##n = b.u32 < n ? a.b##n >> b.u32 : 0) \
    OPCODE(setp_eq_b##n, d->pred = a.b##n == b.b##n) \
    OPCODE(setp_ne_b##n, d->pred = a.b##n != b.b##n)
BITS(UNTYPED) LOGIC(pred)
OPCODE(not_pred, d->pred = !a.pred)
OPCODE(mov_pred, d->pred = a.pred != 0)

static u64 shifted(u64 bits, u8 left, u8 right) { return left > 63 || right > 63 ? 0 : bits << left >> right; }
static u64 ones(u8 count) { return shifted(1, count, 0) - 1; }

#define FIELDS(n) \
    OPCODE(bfe_u##n, d->u##n = shifted(a.u##n, 0, b.u8) & ones(c.u8)) \
    OPCODE(bfi_b##n, u64 field = shifted(ones(REGISTER(4)[lane].u8), c.u8, 0); \
           d->b##n = (b.b##n & ~field) | (shifted(a.b##n, c.u8, 0) & field))
FIELDS(32) FIELDS(64)

OPCODE(prmt_b32, u64 bytes = (u64)b.b32 << 32 | a.b32; d->b32 = 0;
       for (int at = 0; at < 4; at++, c.b32 >>= 4) {
           s8 byte = bytes >> 8 * (c.b32 & 7);
           d->b32 |= (u32)(u8)(c.b32 & 8 ? byte >> 7 : byte) << 8 * at;
       })

// `mov` with a pair in braces, which ptx.py renames.
#define HALVES(n, half) \
    OPCODE(pack_b##n, d->b##n = (b##n)b.b##half << half | a.b##half) \
    OPCODE(unpack_b##n, d->b##half = b.b##n; as[lane].b##half = b.b##n >> half)
HALVES(32, 16) HALVES(64, 32)

// Floats. Without `.rn` the assembler may fuse a product and a sum, and the emulator never does.

#define FLOAT(t, suffix) \
    OPCODE(add_##t, d->t = a.t + b.t) \
    OPCODE(sub_##t, d->t = a.t - b.t) \
    OPCODE(mul_##t, d->t = a.t * b.t) \
    OPCODE(div_##t, d->t = a.t / b.t) \
    OPCODE(rcp_##t, d->t = 1 / a.t) \
    OPCODE(neg_##t, d->t = -a.t) \
    OPCODE(abs_##t, d->t = fabs##suffix(a.t)) \
    OPCODE(sqrt_##t, d->t = sqrt##suffix(a.t)) \
    OPCODE(fma_##t, d->t = fma##suffix(a.t, b.t, c.t)) \
    OPCODE(min_##t, d->t = a.t < b.t || isnan(b.t) ? a.t : b.t) \
    OPCODE(max_##t, d->t = a.t > b.t || isnan(b.t) ? a.t : b.t) \
    OPCODE(copysign_##t, d->t = copysign##suffix(b.t, a.t)) \
    OPCODE(setp_ne_##t, d->pred = a.t < b.t || a.t > b.t) \
    OPCODE(setp_equ_##t, d->pred = !(a.t < b.t || a.t > b.t)) \
    OPCODE(setp_neu_##t, d->pred = a.t != b.t) \
    OPCODE(setp_ltu_##t, d->pred = !(a.t >= b.t)) \
    OPCODE(setp_leu_##t, d->pred = !(a.t > b.t)) \
    OPCODE(setp_gtu_##t, d->pred = !(a.t <= b.t)) \
    OPCODE(setp_geu_##t, d->pred = !(a.t < b.t)) \
    OPCODE(setp_nan_##t, d->pred = isunordered(a.t, b.t)) \
    OPCODE(setp_num_##t, d->pred = !isunordered(a.t, b.t)) \
    ORDERED(t)
FLOAT(f32, f) FLOAT(f64, )

// Conversions. An integer fills its register, which may be wider than its type.

#define TO_INTEGER(to, from) OPCODE(cvt_##to##_##from, d->u64 = (to)a.from)
#define TO_FLOAT(to, from) OPCODE(cvt_##to##_##from, d->to = a.from)
#define FROM_INTEGERS(convert, to) \
    convert(to, s8) convert(to, s16) convert(to, s32) convert(to, s64) \
    convert(to, u8) convert(to, u16) convert(to, u32) convert(to, u64)
#define TO_INTEGERS(n) FROM_INTEGERS(TO_INTEGER, s##n) FROM_INTEGERS(TO_INTEGER, u##n)
BITS(TO_INTEGERS) FROM_INTEGERS(TO_FLOAT, f32) FROM_INTEGERS(TO_FLOAT, f64)
TO_FLOAT(f16, f32) TO_FLOAT(f32, f16) TO_FLOAT(f32, f64) TO_FLOAT(f64, f32)
OPCODE(cvta_to_global_u64, *d = a)

// Memory. The address is the first operand, and the elements of a vector follow it.

#define ACCESS(name, t, memory, statement) OPCODE(name, \
    int count = instruction->count - 1, size = count * sizeof(t); t *elements = memory; \
    for (int at = 0; at < count; at++) { Value *value = REGISTER(1 + at) + lane; statement; })
#define GLOBAL global_memory(d->u64 + instruction->offset, size)
#define SHARED(is_write) shared_memory((u32)(d->u32 + instruction->offset), size, warp->first_thread + lane, is_write)
#define MEMORY(name, t) \
    ACCESS(ld_global_##name, t, GLOBAL, value->u64 = elements[at]) \
    ACCESS(st_global_##name, t, GLOBAL, elements[at] = value->t) \
    ACCESS(ld_shared_##name, t, SHARED(0), value->u64 = elements[at]) \
    ACCESS(st_shared_##name, t, SHARED(1), elements[at] = value->t) \
    OPCODE(ld_param_##name, a.u64 = d->t; as[lane] = a)
#define MEMORIES(n) MEMORY(b##n, b##n) MEMORY(u##n, u##n) MEMORY(s##n, s##n)
MEMORIES(8) BITS(MEMORIES) MEMORY(f32, b32) MEMORY(f64, b64)

OPCODE(atom_global_add_u32, int size = 4; u32 *counter = GLOBAL; as[lane].u32 = *counter; *counter += b.u32)
FOR_WARP(membar_gl) {}  // blocks run one after another, so each sees all that the others wrote

// Threads

FOR_WARP(bra) { EACH_LANE(lanes) warp->next[lane] = instruction->offset; }
FOR_WARP(ret) { warp->running &= ~lanes; }

FOR_WARP(bar_sync) {
    if (instruction->count != 1) fault(LAUNCH_FAILED, "only barriers of the whole block are emulated");
    warp->running &= ~lanes, warp->at_barrier |= lanes;
}

// The scheduler fills in the result once the whole block has come.
FOR_WARP(bar_red_or_pred) {
    if (instruction->count != 3) fault(LAUNCH_FAILED, "only barriers of the whole block are emulated");
    EACH_LANE(lanes) warp->voted |= REGISTER(2)[lane].pred;
    warp->votes = REGISTER(0);
    warp->running &= ~lanes, warp->at_barrier |= lanes;
}

// Threads wait here for the whole warp. One whose partner is past the end keeps its own value.
FOR_WARP(shfl_sync_down_b32) {
    Value *d = REGISTER(0), a[WARP], *b = REGISTER(2), *c = REGISTER(3), *members = REGISTER(4);
    EACH_LANE(lanes)
        if (c[lane].b32 != WARP - 1 || ~members[lane].b32)
            fault(LAUNCH_FAILED, "only shuffles of the whole warp are emulated");
    warp->running &= ~lanes, warp->shuffling |= lanes;
    if (~warp->shuffling) return;
    EACH_LANE(~0u) if (warp->next[lane] != warp->next[0]) return;
    memcpy(a, REGISTER(1), sizeof a);
    EACH_LANE(~0u) {
        u32 partner = lane + b[lane].b32 % WARP;
        d[lane].b32 = a[partner < WARP ? partner : lane].b32;
    }
    warp->running = ~0u, warp->shuffling = 0;
}
