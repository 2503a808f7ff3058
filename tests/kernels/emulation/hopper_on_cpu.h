// Runs the lowered TileLang kernels on a CPU. It stands in for programs/ptx.cuh and for CUDA's built-in names.
//
// Threads are fibers. The first warp that can run does, in an order that changes from block to block. A load lands
// when it starts, while a store and a product read their operands only when they are awaited. So a missing barrier
// tends to give wrong numbers or a deadlock. Layouts are those of the PTX manual; only a GPU confirms them, or a fence.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes)
#define CUDART_INF_F INFINITY
#define OUTLINE [[gnu::noinline]] static

typedef unsigned char uchar;
struct [[gnu::packed]] CUtensorMap { uint64_t address, sizes[5], strides[4], unused[6]; };
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }

constexpr int MOST_SHARED = 227 * 1024, BASE = 1024;
extern "C" { uchar shared[1]; }  // a kernel takes only its address
static struct { unsigned x; } threadIdx, blockIdx;

namespace cpu {

enum Status { FINE, STRAY_ACCESS, MISALIGNED, DEADLOCK, UNFINISHED };
constexpr int MOST_THREADS = 512, STACK_BYTES = 1 << 15;

struct Copy { uchar* global; int shared, bytes; bool swizzled, adds; };
struct Fiber {
    jmp_buf resume;
    const int* watched;  // it waits while this holds `seen`
    int seen, turn, products, stores;
    bool done;
    Copy store[384];
    alignas(64) char stack[STACK_BYTES];
};
struct Meeting { int arrived, round; };
struct Barrier { int arrivals, missing, bytes, phase; };
struct Product { float* c[32]; const uint* a[32]; int a_at, b_at, add, a_transposed, b_transposed, batch; };
struct Warp { Meeting meeting; uint posts[2][32][6]; Product products[64]; int queued, finished, batches; };

struct Block {
    Fiber fibers[MOST_THREADS];
    Warp warps[MOST_THREADS / 32];
    Meeting named[16];
    Barrier barriers[MOST_SHARED / 8];
    alignas(1024) uchar memory[MOST_SHARED];
};

static Block only_block, *block = &only_block;
static jmp_buf scheduler;
static void (*body)();
static void** parameters;
static const uintptr_t* spans;
static int span_count, status, shared_size;

static Fiber& me() { return block->fibers[threadIdx.x]; }
static Warp& warp() { return block->warps[threadIdx.x / 32]; }

OUTLINE void pause(const int* watched) {
    me().watched = watched, me().seen = watched ? *watched : 0;
    if (!_setjmp(me().resume)) _longjmp(scheduler, 1);
}

OUTLINE void resume(int thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(block->fibers[thread].resume, 1);
}

static void live() {
    for (;;) {
        me().done = true;
        pause(nullptr);
        body();
        if (me().stores) status = UNFINISHED;
    }
}

OUTLINE void create(int thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {block->fibers[thread].stack, 0, STACK_BYTES};
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Tells the last thread to arrive so, before any other goes on.
static bool meet(Meeting& meeting, int threads) {
    if (++meeting.arrived < threads) return pause(&meeting.round), false;
    meeting.arrived = 0, ++meeting.round;
    return true;
}

// Gives a lane every lane's words. Two places alternate, as early lanes run ahead.
OUTLINE auto exchange(const void* words, int count) -> uint (*)[6] {
    auto posts = warp().posts[me().turn ^= 1];
    memcpy(posts[threadIdx.x % 32], words, 4 * count);
    meet(warp().meeting, 32);
    return posts;
}

alignas(16) static uchar nowhere[32768];

static uchar* in_shared(int address, int bytes, int alignment) {
    const bool inside = address >= BASE && address - BASE + bytes <= shared_size;
    if (inside && address % alignment == 0) return block->memory + address - BASE;
    status = inside ? MISALIGNED : STRAY_ACCESS;
    return nowhere;
}

static uchar* in_global(const void* pointer, int bytes, int alignment = 16) {
    const uintptr_t address = (uintptr_t)pointer;
    bool inside = false;
    for (int i = 0; i < span_count && !inside; ++i) inside = spans[2 * i] <= address && address + bytes <= spans[2 * i + 1];
    if (inside && address % alignment == 0) return (uchar*)pointer;
    status = inside ? MISALIGNED : STRAY_ACCESS;
    return nowhere;
}

static int swizzle(int address) { return address ^ (address >> 3 & 0x70); }

static bool run_warp(int index, bool backward) {
    for (bool ran = false, again;; ran = true) {
        again = false;
        for (int i = 0; i < 32; ++i) {
            const int thread = 32 * index + (backward ? 31 - i : i);
            const Fiber& fiber = block->fibers[thread];
            if (!fiber.done && !(fiber.watched && *fiber.watched == fiber.seen)) resume(thread), again = true;
        }
        if (!again) return ran;
    }
}

static void start_block(int threads) {
    memset(block->memory, 0xff, shared_size);  // NaN in every format
    memset(block->named, 0, sizeof block->named);
    for (Warp& own : block->warps) own.meeting = {}, own.queued = own.finished = own.batches = 0;
    for (int i = 0; i < threads; ++i) {
        Fiber& fiber = block->fibers[i];
        fiber.done = false, fiber.turn = fiber.products = fiber.stores = 0;
    }
}

// Runs the block until no thread can go on. Returns whether all have ended.
static bool continue_block(int threads, int order) {
    const int count = threads / 32;
    for (int i = 0; i < count && status == FINE;) {
        i = run_warp((order * 5 + (order % 2 ? count - i : i)) % count, order % 2) ? 0 : i + 1;
    }
    for (int i = 0; i < threads; ++i) if (!block->fibers[i].done) return false;
    return true;
}

template <auto FUNCTION> struct Entry;
template <class... A, void (*FUNCTION)(A...)> struct Entry<FUNCTION> {
    template <class Type> static Type take(int place) {
        Type value;
        return memcpy(&value, parameters[place], sizeof value), value;
    }
    template <size_t... PLACE> static void call(std::index_sequence<PLACE...>) { FUNCTION(take<A>(PLACE)...); }

    static void prepare(int shared_bytes, void** given, const uintptr_t* ends, int count) {
        body = [] { call(std::index_sequence_for<A...>()); };
        parameters = given, spans = ends, span_count = count, shared_size = shared_bytes, status = FINE;
    }

    static int run(int blocks, int threads, int shared_bytes, void** given, const uintptr_t* ends, int count) {
        static bool fresh = true;
        static int order;
        for (int thread = 0; thread < MOST_THREADS && (fresh || status != FINE); ++thread) create(thread);
        fresh = false, prepare(shared_bytes, given, ends, count);
        for (blockIdx.x = 0; blockIdx.x < blocks && status == FINE; ++blockIdx.x) {
            start_block(threads);
            if (!continue_block(threads, order++ % 32) && status == FINE) status = DEADLOCK;
        }
        return status;
    }
};

}  // namespace cpu

#define EXPORT(NAME) extern "C" { void* entry = (void*)cpu::Entry<NAME>::run; }

namespace ptx {

using namespace cpu;

static ushort to_half(float value) { return __builtin_bit_cast(ushort, _Float16(value)); }
static ushort to_bfloat(float value) {
    const uint bits = __builtin_bit_cast(uint, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static float widen(uint bits, bool half = HALF) {
    return half ? float(__builtin_bit_cast(_Float16, ushort(bits))) : __builtin_bit_cast(float, bits << 16);
}

OUTLINE uint pack_half(float low, float high) { return to_half(low) | to_half(high) * 0x10000u; }
OUTLINE uint pack(float low, float high) { return HALF ? pack_half(low, high) : to_bfloat(low) | to_bfloat(high) * 0x10000u; }
static float unpack(uint word, int which) { return widen(word >> 16 * which); }
static float exp2(float x) { return x < -126 ? 0 : exp2f(x); }
static float reciprocal(float x) { return 1 / x; }
static float rsqrt(float x) { return 1 / sqrtf(x); }

static int lane() { return threadIdx.x % 32; }
OUTLINE void sync_warp() { meet(warp().meeting, 32); }
static int uniform(int value) { return exchange(&value, 1)[0][0]; }
OUTLINE float from_lane(float value, int source) { return __builtin_bit_cast(float, exchange(&value, 1)[source][0]); }
static float swap(float value, int bits) { return from_lane(value, lane() ^ bits); }

static int elect() { return sync_warp(), lane() == 0; }

static int first_lane(int holds) {
    const auto posts = exchange(&holds, 1);
    for (int i = 0; i < 32; ++i) if (posts[i][0]) return i;
    return -1;
}

// An entry of an 8 x 8 matrix that a warp holds in word m of each lane.
static uint entry(uint (*posts)[6], int m, int row, int column) { return posts[4 * row + column / 2][m] >> column % 2 * 16 & 0xffff; }
static uint transposed_word(uint (*posts)[6], int m) {
    return entry(posts, m, lane() % 4 * 2, lane() / 4) | entry(posts, m, lane() % 4 * 2 + 1, lane() / 4) << 16;
}
OUTLINE uint transpose(uint word) { return transposed_word(exchange(&word, 1), 0); }

template <bool IS_HALF> OUTLINE void small_product(float* c, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
    const uint words[] = {a0, a1, a2, a3, b0, b1};
    const auto posts = exchange(words, 6);
    for (int i = 0; i < 4; ++i) {
        for (int k = 0; k < 16; ++k) {
            c[i] += widen(entry(posts, i / 2 + k / 8 * 2, lane() / 4, k % 8), IS_HALF)
                  * widen(entry(posts, 4 + k / 8, lane() % 4 * 2 + i % 2, k % 8), IS_HALF);
        }
    }
}
constexpr auto mma_half = small_product<true>, mma = small_product<HALF>;

static int shared_address(void* pointer) { return (uchar*)pointer - shared + BASE; }
OUTLINE float read(int address) { return *(float*)in_shared(address, 4, 4); }
OUTLINE void read_pair(float* x, int address) { memcpy(x, in_shared(address, 8, 8), 8); }
OUTLINE void write(int address, float value) { *(float*)in_shared(address, 4, 4) = value; }
OUTLINE void read_words(void* x, int address) { memcpy(x, in_shared(address, 16, 16), 16); }
OUTLINE void write_words(int address, const void* x) { memcpy(in_shared(address, 16, 16), x, 16); }
OUTLINE void load_words(void* x, const void* pointer) { memcpy(x, in_global(pointer, 16), 16); }
OUTLINE void stream_words(void* x, const void* pointer, bool wanted) { wanted ? load_words(x, pointer) : (void)memset(x, 0xff, 16); }
OUTLINE void store_words(const void* pointer, const void* x, bool wanted = true) {
    if (wanted) memcpy(in_global(pointer, 16), x, 16);
}

OUTLINE void read_matrices(uint* x, int row, bool transposed) {
    const auto posts = exchange(in_shared(row, 16, 16), 4);
    const auto at = [&](int m, int r, int c) { return posts[8 * m + r][c / 2] >> c % 2 * 16 & 0xffff; };
    const int group = lane() / 4, pair = lane() % 4 * 2;
    for (int m = 0; m < 4; ++m) x[m] = transposed ? at(m, pair, group) | at(m, pair + 1, group) << 16 : posts[8 * m + group][pair / 2];
}

OUTLINE void write_matrices(int row, const uint* x, bool transposed) {
    const auto posts = exchange(x, 4);
    ushort* target = (ushort*)in_shared(row, 16, 16);
    for (int c = 0; c < 8; ++c) target[c] = transposed ? entry(posts, lane() / 8, c, lane() % 8) : entry(posts, lane() / 8, lane() % 8, c);
}

OUTLINE void sync(int id, int threads) { meet(block->named[id], threads); }
static void publish() {}
template <int COUNT> void set_registers() {}

static Barrier& barrier_at(int address) { return block->barriers[(in_shared(address, 8, 8) - block->memory) / 8]; }
static void init_barrier(int barrier, int arrivals) { barrier_at(barrier) = {arrivals, arrivals, 0, 0}; }

OUTLINE void update(int address, int arrivals, int bytes) {
    Barrier& barrier = barrier_at(address);
    barrier.missing -= arrivals, barrier.bytes += bytes;
    if (barrier.missing == 0 && barrier.bytes == 0) barrier.missing = barrier.arrivals, ++barrier.phase;
}
static void arrive(int barrier) { update(barrier, 1, 0); }
static void expect(int barrier, int bytes) { update(barrier, 1, bytes); }

OUTLINE void wait(int barrier, int phase) {
    while ((barrier_at(barrier).phase & 1) == (phase & 1)) pause(&barrier_at(barrier).phase);
}

// Calls `visit` for each of a tile's 128 rows of 128 bytes, with null where the map has no such row.
template <class Visit> void tile_rows(const CUtensorMap& map, int first, int count, int head, int at, Visit visit) {
    in_shared(at, 16384, 1024), in_global((void*)map.address, 128);
    for (int i = 0; i < 128; ++i) {
        const int place[] = {(1 << 30) - count + i % 64, 2 * head + i / 64, first + count, 1 << 30};
        uint64_t address = map.address, exists = 1;
        for (int axis = 0; axis < 4; ++axis) {
            address += place[axis] * map.strides[axis], exists &= 0 <= place[axis] && place[axis] < map.sizes[axis + 1];
        }
        visit(exists ? in_global((void*)address, 128) : nullptr, at + 128 * i);
    }
}

OUTLINE void load_tile(const CUtensorMap& map, int first, int count, int head, int target, int barrier) {
    static const uchar zeros[128] = {};
    tile_rows(map, first, count, head, target, [](const uchar* row, int at) {
        for (int i = 0; i < 128; i += 16) memcpy(in_shared(swizzle(at + i), 16, 16), (row ? row : zeros) + i, 16);
    });
    update(barrier, 0, -16384);
}

OUTLINE void store_tile(const CUtensorMap& map, int first, int count, int head, int source, bool adds = false) {
    tile_rows(map, first, count, head, source, [=](uchar* row, int at) {
        if (row) me().store[me().stores++] = {row, at, 128, true, adds};
    });
}

static void add_tile(const CUtensorMap& map, int first, int count, int head, int source) {
    store_tile(map, first, count, head, source, true);
}

// Blocks run one after the other, so a counter must have been set already.
static void release(const int* counter, int value) { *(int*)counter = value; }
static void acquire(const int* counter, int value) { status = *counter < value ? DEADLOCK : status; }

static void load_bytes(const void* source, int bytes, int target, int barrier) {
    memcpy(in_shared(target, bytes, 16), in_global(source, bytes), bytes);
    update(barrier, 0, -bytes);
}

static void store_bytes(const void* target, int bytes, int source) {
    me().store[me().stores++] = {in_global(target, bytes), source, bytes, false};
}

static void prefetch_tile(const CUtensorMap& map, int first, int count, int head) {
    tile_rows(map, first, count, head, BASE, [](uchar*, int) {});
}
static void prefetch_bytes(const void* source, int bytes) { in_global(source, bytes); }
static void prefetch_map(const CUtensorMap& map) { in_global((void*)map.address, 128); }
static void commit_stores() {}

OUTLINE void await_stores() {
    for (; me().stores > 0; --me().stores) {
        const Copy& copy = me().store[me().stores - 1];
        for (int i = 0; i < copy.bytes; i += 4) {
            const uint word = *(uint*)in_shared(copy.swizzled ? swizzle(copy.shared + i) : copy.shared + i, 4, 4);
            uint& target = *(uint*)(copy.global + i);
            target = copy.adds ? pack(unpack(word, 0) + unpack(target, 0), unpack(word, 1) + unpack(target, 1)) : word;
        }
    }
}

OUTLINE void queue(float* c, const uint* a, int a_at, int b_at, int add, int a_transposed, int b_transposed) {
    Product& product = warp().products[me().products++ % 64];
    product.c[lane()] = c, product.a[lane()] = a, product.a_at = a_at, product.b_at = b_at;
    product.add = add, product.a_transposed = a_transposed, product.b_transposed = b_transposed, product.batch = warp().batches;
}

template <int ADD, int B_TRANSPOSED> void wgmma(float* c, const uint* a, int b, int b_offset) {
    queue(c, a, 0, b + b_offset, ADD, 0, B_TRANSPOSED);
}
template <int ADD, int B_TRANSPOSED, int A_TRANSPOSED> void wgmma(float* c, int a, int a_offset, int b, int b_offset) {
    queue(c, nullptr, a + a_offset, b + b_offset, ADD, A_TRANSPOSED, B_TRANSPOSED);
}

static float operand(int at, bool transposed, int index, int k) {
    return widen(*(ushort*)in_shared(swizzle(at + (transposed ? 128 * k + 2 * index : 128 * index + 2 * k)), 2, 2));
}

OUTLINE void execute(const Product& product) {
    float b[16][64];
    for (int k = 0; k < 16; ++k) for (int n = 0; n < 64; ++n) b[k][n] = operand(product.b_at, product.b_transposed, n, k);
    for (int row = 0; row < 16; ++row) {
        float sums[64] = {};
        for (int k = 0; k < 16; ++k) {
            const uint* words = product.a[row % 8 * 4 + k % 8 / 2];
            const float a = words ? unpack(words[row / 8 + k / 8 * 2], k % 2)
                                  : operand(product.a_at, product.a_transposed, threadIdx.x / 32 % 4 * 16 + row, k);
            for (int n = 0; n < 64; ++n) sums[n] += a * b[k][n];
        }
        for (int n = 0; n < 64; ++n) {
            float& sum = product.c[row % 8 * 4 + n % 8 / 2][n / 8 * 4 + row / 8 * 2 + n % 2];
            sum = product.add ? sum + sums[n] : sums[n];
        }
    }
}

static void begin_wgmma() {}
OUTLINE void commit_wgmma() { if (meet(warp().meeting, 32)) warp().queued = me().products, ++warp().batches; }

template <int PENDING> OUTLINE void await_wgmma() {
    Warp& own = warp();
    if (!meet(own.meeting, 32)) return;
    while (own.finished < own.queued && own.products[own.finished % 64].batch < own.batches - PENDING) {
        execute(own.products[own.finished++ % 64]);
    }
}

template <int COUNT> void pin(void*) {}
template <int COUNT> void materialize(void*) {}

}  // namespace ptx
