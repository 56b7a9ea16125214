// A stand-in for NVIDIA's driver. It has two devices, keeps each thread's stack of contexts, hands
// out host memory, and passes launches on to card.py. Tests reach it by the names stand_in_*.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY };
enum { INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, RELAXED_CAPTURE = 2 };
enum { DEVICES = 2, VERSION = 13000, ALIGNMENT = 256, PAGE = 4096, MOST_BLOCKS = 1 << 22 };
static const size_t MEMORY = (size_t)1 << 38;

typedef struct { int device; } Context;
typedef struct { Context *context; } Stream;
typedef struct { int is_loaded, target; } Library;
typedef struct { Library *library; char *name; } Kernel;
typedef struct { char *start; size_t size; int device, is_live; } Block;
typedef struct {
    Kernel *kernel;
    const char *name;
    unsigned grid[3], block[3], shared;
    int device, target;
    Stream *stream;
    void **parameters;
} Launch;

int stand_in_capabilities[DEVICES];
Stream *stand_in_captured;  // the stream that a graph is being captured from
long stand_in_live_blocks;
void (*stand_in_on_call)(const char *name);
int (*stand_in_on_launch)(Launch *launch);

static Context contexts[DEVICES] = {{0}, {1}};
static __thread Context *stack[64];  // the first is always NULL
static __thread int depth, capture_mode;

#define CURRENT stack[depth]
#define CALLED if (stand_in_on_call) stand_in_on_call(__func__)
#define IN_CONTEXT CALLED; if (!CURRENT) return INVALID_CONTEXT
// What a capture forbids: some calls unless the thread has asked to be trusted, and some always.
#define UNSAFE_IN_CAPTURE if (stand_in_captured && capture_mode != RELAXED_CAPTURE) return CAPTURE_UNSUPPORTED
#define NOT_IN_CAPTURE if (stand_in_captured) return CAPTURE_UNSUPPORTED

// Memory. No address is used twice, so a stale pointer never looks alive.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block blocks[MOST_BLOCKS];
static long count;
static char *arena;
static size_t used;

Block *stand_in_block_at(char *address) {
    long low = 0, high = count;
    while (high - low > 1) {
        long middle = (low + high) / 2;
        *(blocks[middle].start <= address ? &low : &high) = middle;
    }
    Block *block = blocks + low;
    return block->is_live && block->start <= address && address < block->start + block->size ? block : NULL;
}

static void release(Block *block) {
    uintptr_t first_page = ((uintptr_t)block->start + PAGE - 1) & -PAGE, end = (uintptr_t)block->start + block->size;
    if (first_page < end) madvise((void *)first_page, (end - first_page) & -PAGE, MADV_DONTNEED);
    block->is_live = 0;
    __atomic_fetch_sub(&stand_in_live_blocks, 1, __ATOMIC_RELAXED);
}

int cuMemAlloc(char **address, size_t size) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    if (!size) return INVALID_VALUE;
    pthread_mutex_lock(&lock);
    if (!arena) arena = mmap(0, MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    int fits = arena != MAP_FAILED && count < MOST_BLOCKS && used + size <= MEMORY;
    if (fits) {
        blocks[count] = (Block){*address = arena + used, size, CURRENT->device, 1};
        count++;
        used += (size / ALIGNMENT + 1) * ALIGNMENT;
        __atomic_fetch_add(&stand_in_live_blocks, 1, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&lock);
    if (fits) memset(*address, 0xff, size);  // NaN, so that reading what nobody wrote shows
    return fits ? OK : OUT_OF_MEMORY;
}

int cuMemFree(char *address) {
    CALLED;
    UNSAFE_IN_CAPTURE;
    Block *block = stand_in_block_at(address);
    if (!block || block->start != address) return INVALID_VALUE;
    release(block);
    return OK;
}

int cuMemAllocManaged(char **address, size_t size, unsigned flags) { return cuMemAlloc(address, size); }
int cuMemGetInfo(size_t *free, size_t *total) { IN_CONTEXT; *free = *total = MEMORY; return OK; }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size, Stream *_) { IN_CONTEXT; memcpy(to, from, size); return OK; }
int cuMemcpyDtoHAsync(void *to, void *from, size_t size, Stream *_) { IN_CONTEXT; memcpy(to, from, size); return OK; }
int cuMemcpyHtoD(void *to, void *from, size_t size) { NOT_IN_CAPTURE; IN_CONTEXT; memcpy(to, from, size); return OK; }
int cuMemcpyDtoH(void *to, void *from, size_t size) { NOT_IN_CAPTURE; IN_CONTEXT; memcpy(to, from, size); return OK; }
int cuMemcpyDtoD(void *to, void *from, size_t size) { IN_CONTEXT; memmove(to, from, size); return OK; }
int cuMemsetD8Async(void *to, char byte, size_t size, Stream *_) { IN_CONTEXT; memset(to, byte, size); return OK; }

// Devices

int cuInit(unsigned flags) { return OK; }
int cuDriverGetVersion(int *version) { *version = VERSION; return OK; }
int cuGetErrorName(int error, const char **text) { *text = "CUDA_ERROR"; return OK; }
int cuGetErrorString(int error, const char **text) { *text = "refused by the stand-in"; return OK; }
int cuDeviceGetCount(int *devices) { *devices = DEVICES; return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return index < DEVICES ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Stand-in"); return OK; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device, 16); return OK; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MAJOR = 75, MINOR = 76 };
    int capability = stand_in_capabilities[device];
    *value = attribute == MAJOR ? capability / 10 : attribute == MINOR ? capability % 10 : 0;
    return OK;
}

// Contexts

int cuDevicePrimaryCtxRetain(Context **context, int device) { CALLED; *context = contexts + device; return OK; }
int cuDevicePrimaryCtxRelease(int device) { CALLED; return OK; }

int cuDevicePrimaryCtxReset(int device) {
    CALLED;
    for (Block *block = blocks; block < blocks + count; block++)
        if (block->is_live && block->device == device) release(block);
    return OK;
}

int cuCtxGetCurrent(Context **context) { CALLED; *context = CURRENT; return OK; }
int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = CURRENT->device; return OK; }
int cuCtxPushCurrent(Context *context) { CALLED; stack[++depth] = context; return OK; }
int cuCtxSynchronize(void) { IN_CONTEXT; NOT_IN_CAPTURE; return OK; }

int cuCtxPopCurrent(Context **context) {
    IN_CONTEXT;
    if (context) *context = CURRENT;
    depth--;
    return OK;
}

int cuCtxSetCurrent(Context *context) {
    CALLED;
    depth -= depth > 0;
    if (context) stack[++depth] = context;
    return OK;
}

// Streams. The handles 0, 1 and 2 are the default ones of whatever context is current.

static Context *context_of(Stream *stream) { return (uintptr_t)stream > 2 ? stream->context : CURRENT; }

int cuStreamCreate(Stream **stream, unsigned flags) {
    IN_CONTEXT;
    (*stream = malloc(sizeof(Stream)))->context = CURRENT;
    return OK;
}

int cuStreamDestroy(Stream *stream) { CALLED; stream->context = NULL; return OK; }
int cuStreamGetCtx(Stream *stream, Context **context) { CALLED; *context = context_of(stream); return OK; }

static int is_captured(Stream *stream) { return stream && stream == stand_in_captured; }

int cuStreamSynchronize(Stream *stream) { CALLED; return is_captured(stream) ? CAPTURE_UNSUPPORTED : OK; }
int cuStreamIsCapturing(Stream *stream, int *status) { IN_CONTEXT; *status = is_captured(stream); return OK; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode, *mode = before;
    return OK;
}

// Kernels

int cuLibraryLoadData(Library **library, const char *code) {
    CALLED;
    enum { ABI = 8, FLAGS = 48 };  // in the ELF header. From ABI 8 on, the target is the flags' second byte
    *(*library = malloc(sizeof(Library))) = (Library){1, (unsigned char)code[FLAGS + (code[ABI] >= 8)]};
    return memcmp(code, "\177ELF", 4) ? INVALID_VALUE : OK;
}

int cuLibraryUnload(Library *library) { CALLED; library->is_loaded = 0; return OK; }
int cuKernelGetAttribute(int *value, int attribute, Kernel *kernel, int device) { *value = 0; return OK; }

int cuLibraryGetKernel(Kernel **kernel, Library *library, const char *name) {
    CALLED;
    *(*kernel = malloc(sizeof(Kernel))) = (Kernel){library, strdup(name)};
    return OK;
}

int cuLaunchKernel(Kernel *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Stream *stream, void **parameters, void **extra) {
    IN_CONTEXT;
    if (!kernel->library->is_loaded || context_of(stream) != CURRENT) return INVALID_HANDLE;
    if (!gx || gx >> 31 || !bx || bx * by * bz > 1024 || shared > 48 << 10) return INVALID_VALUE;
    Launch launch = {kernel, kernel->name, {gx, gy, gz}, {bx, by, bz}, shared,
                     CURRENT->device, kernel->library->target, stream, parameters};
    return stand_in_on_launch ? stand_in_on_launch(&launch) : OK;
}

typedef struct { unsigned grid[3], block[3], shared; Stream *stream; } Configuration;

int cuLaunchKernelEx(Configuration *c, Kernel *kernel, void **parameters, void **extra) {
    return cuLaunchKernel(kernel, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1],
                          c->block[2], c->shared, c->stream, parameters, extra);
}

// NVIDIA's Python packages find every function through this one, by its name without a version.

static int unsupported(void) { CALLED; return NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
    if (!*function) *function = unsupported;
    if (status) *status = OK;
    return OK;
}
