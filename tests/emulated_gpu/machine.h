// What the scheduler (machine.c) and the opcodes (opcodes.c) share. ptx.py has the same structures.

#include <stddef.h>
#include <stdint.h>

enum { WARP = 32, MOST_OPERANDS = 6 };
enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };  // CUDA's codes

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef _Float16 f16; typedef float f32; typedef double f64;
typedef u8 b8; typedef u16 b16; typedef u32 b32; typedef u64 b64; typedef u8 pred;

// One thread's register, as each of PTX's types. Constants and parameters are registers too.
typedef union {
    u8 u8, b8, pred; u16 u16, b16; u32 u32, b32; u64 u64, b64;
    s8 s8; s16 s16; s32 s32; s64 s64; f16 f16; f32 f32; f64 f64;
} Value;

typedef u32 Lanes;  // a bit for each thread of a warp

typedef struct {
    Value (*registers)[WARP];
    int next[WARP];                         // each thread's next instruction
    Lanes running, shuffling, at_barrier;   // a thread that is in none of them has ended
    int first_thread;
    Value *votes;                           // where a voting barrier's result goes, or NULL
    int voted;                              // has one of its threads voted yes there?
} Warp;

typedef struct Instruction {
    void (*execute)(Warp *warp, const struct Instruction *instruction, Lanes lanes);
    int guard, is_negated;          // the register of its predicate
    int count, operands[MOST_OPERANDS];
    int ends_run;                   // may threads part here, or meet others at the next one?
    s64 offset;                     // of an address, or the target of a branch
    u64 executed;                   // by how many threads, in all launches so far
} Instruction;

#define EACH_LANE(lanes) \
    for (Lanes left = (lanes), lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)

// Both check the access, and end the launch with a fault if a GPU could not make it safely.
void *global_memory(u64 address, size_t size);
void *shared_memory(u64 address, size_t size, int thread, int is_write);

_Noreturn void fault(int status, const char *format, ...);
