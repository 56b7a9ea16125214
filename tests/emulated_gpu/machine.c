// Runs a kernel's grid: one block at a time, and in it one warp at a time up to the next barrier.

#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum { THREAD, THREADS, BLOCK, BLOCKS };  // the first registers, as in ptx.py
enum { MOST_WARPS = 32, MOST_SHARED = 48 << 10, NOBODY = -1, SEVERAL = -2 };
enum { MOST_RUNS = 1 << 22 };  // of branches between barriers. A warp that takes more is waiting in vain

typedef struct { u64 start, size; } Allocation;

typedef struct {
    Instruction *program;
    u64 *initial;  // each register's first value
    Allocation *allocations;  // those that the kernel's parameters point into
    int register_count, allocation_count, blocks, threads, shared_size;
    int first_block;  // a GPU promises no order, so the caller varies it
    int failed_at;
    char message[200];
} Grid;

static Grid *grid;
static jmp_buf on_fault;
static char shared[MOST_SHARED] __attribute__((aligned(16)));
static struct { short writer, reader; } since_barrier[MOST_SHARED];

void fault(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(grid->message, sizeof grid->message, format, arguments);
    va_end(arguments);
    longjmp(on_fault, status);
}

void *global_memory(u64 address, size_t size) {
    if (address & (size - 1)) fault(MISALIGNED_ADDRESS, "an access of %zu bytes is misaligned", size);
    for (Allocation *each = grid->allocations; each < grid->allocations + grid->allocation_count; each++)
        if (address >= each->start && address - each->start + size <= each->size) return (void *)address;
    fault(ILLEGAL_ADDRESS, "an access of %zu bytes at %#lx is outside the kernel's arrays", size, address);
}

void *shared_memory(u64 address, size_t size, int thread, int is_write) {
    if (address & (size - 1)) fault(MISALIGNED_ADDRESS, "an access to shared memory is misaligned");
    if (address + size > grid->shared_size) fault(ILLEGAL_ADDRESS, "an access is outside shared memory");
    for (u64 byte = address; byte < address + size; byte++) {
        short *writer = &since_barrier[byte].writer, *reader = &since_barrier[byte].reader;
        if ((*writer != NOBODY && *writer != thread) || (is_write && *reader != NOBODY && *reader != thread))
            fault(LAUNCH_FAILED, "two threads race for byte %lu of shared memory", byte);
        if (is_write) *writer = thread;
        else *reader = *reader == NOBODY || *reader == thread ? thread : SEVERAL;
    }
    return shared + address;
}

// The threads that are furthest behind go first, so that those which a branch parted meet again.
static Lanes furthest_behind(Warp *warp, int *at) {
    Lanes lanes = 0;
    *at = INT_MAX;
    EACH_LANE(warp->running) {
        if (warp->next[lane] < *at) *at = warp->next[lane], lanes = 0;
        if (warp->next[lane] == *at) lanes |= 1u << lane;
    }
    return lanes;
}

static Lanes enabled(Warp *warp, const Instruction *instruction, Lanes lanes) {
    if (instruction->guard < 0) return lanes;
    Lanes found = 0;
    EACH_LANE(lanes) found |= (Lanes)(warp->registers[instruction->guard][lane].pred != instruction->is_negated) << lane;
    return found;
}

static void run_warp(Warp *warp) {
    for (long runs = 0; warp->running; runs++) {
        if (runs == MOST_RUNS) fault(LAUNCH_FAILED, "a warp never comes to a barrier or to its end");
        int at;
        Lanes lanes = furthest_behind(warp, &at);
        Instruction *instruction;
        do {
            instruction = grid->program + (grid->failed_at = at++);
            if (instruction->ends_run) EACH_LANE(lanes) warp->next[lane] = at;
            Lanes taking_part = enabled(warp, instruction, lanes);
            instruction->executed += __builtin_popcount(taking_part);
            if (taking_part) instruction->execute(warp, instruction, taking_part);
        } while (!instruction->ends_run);
    }
    if (warp->shuffling) {
        grid->failed_at = warp->next[__builtin_ctz(warp->shuffling)] - 1;
        fault(LAUNCH_FAILED, "some threads of a warp skip a shuffle");
    }
}

static Lanes threads_of(Warp *warp) {
    int count = grid->threads - warp->first_thread;
    return count < WARP ? (1u << count) - 1 : ~0u;
}

// Lets the block past a barrier, and says whether it was at one.
static int pass_barrier(Warp *warps, Warp *end) {
    int barrier = -1, voted = 0;
    for (Warp *warp = warps; warp < end; warp++) voted |= warp->voted;
    for (Warp *warp = warps; warp < end; warp++) EACH_LANE(warp->at_barrier) barrier = warp->next[lane];
    if (barrier < 0) return 0;
    grid->failed_at = barrier - 1;
    for (Warp *warp = warps; warp < end; warp++) {
        EACH_LANE(threads_of(warp))
            if (!(warp->at_barrier >> lane & 1) || warp->next[lane] != barrier)
                fault(LAUNCH_FAILED, "thread %d skips a barrier", warp->first_thread + lane);
        if (warp->votes) EACH_LANE(~0u) warp->votes[lane].pred = voted;
        warp->running = warp->at_barrier, warp->at_barrier = 0, warp->votes = NULL, warp->voted = 0;
    }
    return 1;
}

static void run_block(Warp *warps, Warp *end, int block) {
    memset(shared, 0xff, grid->shared_size);  // NaN, so that reading what nobody wrote shows
    for (Warp *warp = warps; warp < end; warp++) {
        warp->running = threads_of(warp);
        EACH_LANE(~0u) warp->next[lane] = 0, warp->registers[BLOCK][lane].u64 = block;
    }
    do {
        memset(since_barrier, NOBODY, grid->shared_size * sizeof *since_barrier);
        for (Warp *warp = warps; warp < end; warp++) run_warp(warp);
    } while (pass_barrier(warps, end));
}

// Returns 0, or the status of a fault. Only one thread may be in here at a time.
int run_grid(Grid *launched) {
    grid = launched;
    Warp warps[MOST_WARPS] = {0}, *end = warps + (grid->threads + WARP - 1) / WARP;
    Value (*registers)[WARP] = malloc((end - warps) * grid->register_count * sizeof *registers);
    grid->initial[THREADS] = grid->threads, grid->initial[BLOCKS] = grid->blocks;
    for (Warp *warp = warps; warp < end; warp++) {
        warp->first_thread = (warp - warps) * WARP;
        warp->registers = registers + (warp - warps) * grid->register_count;
        for (int number = 0; number < grid->register_count; number++)
            for (int lane = 0; lane < WARP; lane++)
                warp->registers[number][lane].u64 = number == THREAD ? warp->first_thread + lane : grid->initial[number];
    }
    int status = setjmp(on_fault);
    for (long done = 0; !status && done < grid->blocks; done++)
        run_block(warps, end, (grid->first_block + done) % grid->blocks);
    free(registers);
    return status;
}
