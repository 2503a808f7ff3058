// Runs the SM70 back end's CUDA sources on a CPU. It stands in for ptx.cuh and for CUDA's built-in names.
//
// Threads are fibers. A warp runs alone up to the next block barrier, and each of its lanes alone up to the next warp
// instruction; both orders alternate from block to block. So a missing barrier of either kind gives wrong numbers.
// The tensor-core layouts are those of the PTX manual. Only a GPU can confirm them.
#pragma once
#define QWEN_GDN_PTX
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#define INLINE inline
#define OUTLINE inline
#define KERNEL(...) void

namespace cpu {

enum Status { FINE, STRAY_ACCESS, MISALIGNED, DIVERGED, WRONG_PARAMETERS, SHARED_OVERRUN };
enum Stop { WARP_INSTRUCTION, BARRIER, DONE };
constexpr int MOST_THREADS = 256, STACK_BYTES = 1 << 16, MOST_SHARED = 1 << 16;

struct Fiber {
    jmp_buf resume;
    Stop stop;
    int turn;
    alignas(64) char stack[STACK_BYTES];
};

struct Index { unsigned x; };
struct Posts { unsigned word[32][4]; float value[32][8]; };

static Fiber fibers[MOST_THREADS];
static Posts posts[MOST_THREADS / 32][2];
static jmp_buf scheduler;
static void (*body)();
static const char* parameters;
static const uintptr_t* spans;
static int span_count, status, shared_size;
static bool fresh = true;

}  // namespace cpu

static cpu::Index threadIdx, blockIdx, blockDim, gridDim;
alignas(16) static unsigned char shared_bytes[cpu::MOST_SHARED + 4096];

namespace cpu {

[[gnu::noinline]] static void pause(Stop stop) {
    fibers[threadIdx.x].stop = stop;
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] static void resume(int thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

static void live() {
    for (;;) {
        pause(DONE);
        body();
    }
}

[[gnu::noinline]] static void create(int thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibers[thread].stack, 0, STACK_BYTES};
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Where a lane leaves its part of the next warp instruction. Two alternate, as early lanes run ahead.
static Posts& next_posts() { return posts[threadIdx.x / 32][fibers[threadIdx.x].turn ^= 1]; }

[[gnu::noinline]] static void* checked(const void* pointer, int size, int alignment) {
    alignas(16) static char nowhere[16];
    const uintptr_t address = (uintptr_t)pointer;
    bool inside = address - (uintptr_t)shared_bytes + size <= (uintptr_t)shared_size && pointer >= shared_bytes;
    for (int i = 0; i < span_count && !inside; ++i) {
        inside = spans[2 * i] <= address && address + size <= spans[2 * i + 1];
    }
    if (inside && address % alignment == 0) return (void*)pointer;
    status = inside ? MISALIGNED : STRAY_ACCESS;
    return nowhere;
}

static Stop run_warp(int warp, bool backward) {
    for (;;) {
        for (int i = 0; i < 32; ++i) resume(32 * warp + (backward ? 31 - i : i));
        const Stop stop = fibers[32 * warp].stop;
        for (int i = 1; i < 32; ++i) {
            if (fibers[32 * warp + i].stop != stop) status = DIVERGED;
        }
        if (stop != WARP_INSTRUCTION || status == DIVERGED) return stop;
    }
}

static void run_block(int warps, bool backward) {
    memset(shared_bytes, 0xff, sizeof shared_bytes);  // NaN in every format
    for (int i = 0; i < 32 * warps; ++i) fibers[i].turn = 0;
    for (int done = 0; done == 0 && status != DIVERGED;) {
        for (int i = 0; i < warps; ++i) done += run_warp(backward ? warps - 1 - i : i, backward) == DONE;
        if (shared_size > 0 && done % warps != 0) status = DIVERGED;
    }
    for (int i = shared_size; i < shared_size + 4096; ++i) {
        if (shared_bytes[i] != 0xff) status = SHARED_OVERRUN;
    }
}

template <class A> static A take(int& offset) {
    offset = (offset + alignof(A) - 1) / alignof(A) * alignof(A) + sizeof(A);
    return *(const A*)(parameters + offset - sizeof(A));
}

template <auto FUNCTION> struct Entry;
template <class... A, void (*FUNCTION)(A...)> struct Entry<FUNCTION> {
    struct Call { Call(A... args) { FUNCTION(args...); } };

    static void call() {
        int offset = 0;
        Call{take<A>(offset)...};
    }

    static int run(int blocks, int threads, int shared, const char* given, int size, const uintptr_t* ends, int count) {
        int needed = 0;
        ((needed = (needed + alignof(A) - 1) / alignof(A) * alignof(A) + sizeof(A)), ...);
        if (needed != size || threads > MOST_THREADS || shared > MOST_SHARED) return WRONG_PARAMETERS;
        for (int thread = 0; thread < MOST_THREADS && (fresh || status == DIVERGED); ++thread) create(thread);
        fresh = false;
        body = call, parameters = given, spans = ends, span_count = count, shared_size = shared, status = FINE;
        gridDim.x = blocks, blockDim.x = threads;
        for (blockIdx.x = 0; blockIdx.x < gridDim.x && status == FINE; ++blockIdx.x) {
            run_block(threads / 32, blockIdx.x % 2);
        }
        return status;
    }
};

}  // namespace cpu

#define EXPORT(NAME) extern "C" { void* entry_##NAME = (void*)cpu::Entry<NAME>::run; }

template <class V> inline V& at(const void* address) { return *(V*)cpu::checked(address, sizeof(V), alignof(V)); }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float widen_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short round_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline unsigned round_to_halves(float low, float high) { return round_to_half(low) | round_to_half(high) * 0x10000u; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline int __clz(int x) { return __builtin_clz(x); }
inline void atomicMax(unsigned* target, unsigned value) { *target = *target > value ? *target : value; }
inline void __syncthreads() { cpu::pause(cpu::BARRIER); }
inline void __syncwarp() { cpu::pause(cpu::WARP_INSTRUCTION); }
#define __expf expf

[[gnu::noinline]] inline float __shfl_sync(unsigned, float value, int source) {
    cpu::Posts& posts = cpu::next_posts();
    posts.value[threadIdx.x % 32][0] = value;
    __syncwarp();
    return posts.value[source][0];
}

inline float __shfl_xor_sync(unsigned mask, float value, int bits) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

inline void post_halves(float* values, const unsigned* words, int count) {
    for (int i = 0; i < count; ++i) values[i] = widen_half(words[i / 2] >> i % 2 * 16);
}

// Lanes 4g..4g+3 hold rows (of A) and columns (of B) 0..3 of one product, and the lanes 16 above them hold 4..7.
template <bool A_ALONG, bool B_ALONG> [[gnu::noinline]] void mma_884(float* c, const unsigned* a, const unsigned* b) {
    cpu::Posts& posts = cpu::next_posts();
    const int lane = threadIdx.x % 32;
    post_halves(posts.value[lane], a, 4);
    post_halves(posts.value[lane] + 4, b, 4);
    __syncwarp();
    const auto entry = [&](bool along, int side, int index, int k) {
        return posts.value[(lane & 12) + index / 4 * 16 + (along ? index % 4 : k)][4 * side + (along ? k : index % 4)];
    };
    _Pragma("GCC unroll 8") for (int i = 0; i < 8; ++i) {
        const int row = lane / 16 * 4 + (lane & 1) + (i & 2), column = (i & 5) + (lane & 2);
        _Pragma("GCC unroll 4") for (int k = 0; k < 4; ++k) {
            c[i] += entry(A_ALONG, 0, row, k) * entry(B_ALONG, 1, column, k);
        }
    }
}

// Lane l holds terms 2 (l % 4) and the next: of rows l / 4 and l / 4 + 8 of A, and of column l / 4 of B.
[[gnu::noinline]] inline void mma_1688(float* c, const unsigned* a, unsigned b) {
    cpu::Posts& posts = cpu::next_posts();
    const int lane = threadIdx.x % 32;
    post_halves(posts.value[lane], a, 4);
    post_halves(posts.value[lane] + 4, &b, 2);
    __syncwarp();
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) {
        const int column = lane % 4 * 2 + i % 2;
        _Pragma("GCC unroll 8") for (int k = 0; k < 8; ++k) {
            c[i] += posts.value[lane / 4 * 4 + k / 2][i / 2 * 2 + k % 2] * posts.value[4 * column + k / 2][4 + k % 2];
        }
    }
}

template <bool TRANSPOSED> [[gnu::noinline]] void load_matrices(unsigned* words, const void* row) {
    cpu::Posts& posts = cpu::next_posts();
    const int lane = threadIdx.x % 32;
    memcpy(posts.word[lane], cpu::checked(row, 16, 16), 16);
    __syncwarp();
    for (int m = 0; m < 4; ++m) {
        const auto entry = [&](int r, int c) { return posts.word[8 * m + r][c / 2] >> c % 2 * 16 & 0xffff; };
        const int group = lane / 4, pair = lane % 4 * 2;
        words[m] = TRANSPOSED ? entry(pair, group) | entry(pair + 1, group) << 16 : posts.word[8 * m + group][pair / 2];
    }
}
