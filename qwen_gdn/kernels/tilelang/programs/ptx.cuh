// One function for each instruction that the programs call. A shared-memory address is an int.
//
// The build defines ELEMENT as the PTX name of the tensors' type: bf16, f16 or f32.
#define INLINE __device__ __forceinline__
#define QUOTED(text) #text
#define TEXT(macro) QUOTED(macro)
#define KIND TEXT(ELEMENT)
#define CUDART_INF_F __int_as_float(0x7f800000)

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;
typedef long long int64_t;
struct alignas(64) CUtensorMap { uint opaque[32]; };

namespace ptx {

// Numbers. A word holds two 16-bit elements.

constexpr bool HALF = KIND[0] == 'f';

INLINE uint pack_half(float low, float high) {
    uint word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

INLINE uint pack(float low, float high) {
    if (HALF) return pack_half(low, high);
    uint word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

INLINE float unpack(uint word, int which) {
    if (!HALF) return __uint_as_float(which ? word & 0xffff0000u : word << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort)(word >> 16 * which)));
    return value;
}

#define APPROXIMATE(name, instruction)                                            \
    INLINE float name(float x) {                                                  \
        asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x));                     \
        return x;                                                                 \
    }
APPROXIMATE(exp2, "ex2")
APPROXIMATE(reciprocal, "rcp")
APPROXIMATE(rsqrt, "rsqrt")

// A warp.

INLINE int lane() {
    int index;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
    return index;
}

INLINE void sync_warp() { __syncwarp(); }
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
INLINE float from_lane(float value, int lane) { return __shfl_sync(~0u, value, lane); }
INLINE float swap(float value, int bits) { return __shfl_xor_sync(~0u, value, bits); }
INLINE int first_lane(bool holds) { return __ffs(__ballot_sync(~0u, holds)) - 1; }

// True in one lane, and always in the same. Unlike a test of the lane, it keeps the branch's values uniform.
INLINE int elect() {
    int chosen;
    asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}" : "=r"(chosen));
    return chosen;
}

INLINE uint transpose(uint word) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
}

#define MMA(kind)                                                                                    \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." kind "." kind ".f32 "                      \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                             \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                    \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
INLINE void mma_half(float* c, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) { MMA("f16"); }
INLINE void mma(float* c, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) { MMA(KIND); }

// Shared and global memory.

INLINE int shared_address(void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE float read(int address) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
}

INLINE void read_pair(float* x, int address) {
    asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];" : "=f"(x[0]), "=f"(x[1]) : "r"(address) : "memory");
}

INLINE void write(int address, float value) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

#define INTO(x) "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
#define FROM(x) "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])

template <class Word> INLINE void read_words(Word* x, int address) {
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];" : INTO(x) : "r"(address) : "memory");
}

template <class Word> INLINE void write_words(int address, const Word* x) {
    asm volatile("st.shared.v4.b32 [%4], {%0,%1,%2,%3};" ::FROM(x), "r"(address) : "memory");
}

INLINE void load_words(void* words, const void* pointer) {
    uint* x = (uint*)words;
    asm volatile("ld.global.nc.L2::128B.v4.b32 {%0,%1,%2,%3}, [%4];" : INTO(x) : "l"(pointer));
}

// For data that is read once. The words are undefined unless they are `wanted`.
INLINE void stream_words(uint* x, const void* pointer, bool wanted) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %5, 0;\n"
                 "@wanted ld.global.nc.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4];\n}"
                 : INTO(x) : "l"(pointer), "r"((int)wanted));
}

INLINE void store_words(const void* pointer, const void* words, bool wanted = true) {
    const uint* x = (const uint*)words;
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %5, 0;\n@wanted st.global.v4.b32 [%4], {%0,%1,%2,%3};\n}"
                 ::FROM(x), "l"(pointer), "r"((int)wanted) : "memory");
}

#define MATRICES "matrix.sync.aligned.m8n8.x4"

INLINE void read_matrices(uint* x, int row, bool transposed) {
    if (transposed)
        asm volatile("ld" MATRICES ".trans.shared.b16 {%0,%1,%2,%3}, [%4];" : INTO(x) : "r"(row) : "memory");
    else asm volatile("ld" MATRICES ".shared.b16 {%0,%1,%2,%3}, [%4];" : INTO(x) : "r"(row) : "memory");
}

INLINE void write_matrices(int row, const uint* x, bool transposed) {
    if (transposed) asm volatile("st" MATRICES ".trans.shared.b16 [%4], {%0,%1,%2,%3};" ::FROM(x), "r"(row) : "memory");
    else asm volatile("st" MATRICES ".shared.b16 [%4], {%0,%1,%2,%3};" ::FROM(x), "r"(row) : "memory");
}

// Barriers.

INLINE void sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Makes this thread's writes to shared memory visible to wgmma and to TMA.
INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void init_barrier(int barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void arrive(int barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

INLINE void expect(int barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Returns once the barrier has completed its phase number `phase`, counted from 0. Phase -1 is over at the start.
INLINE void wait(int barrier, int phase) {
    asm volatile("{\n.reg .pred over;\nAGAIN:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n@!over bra AGAIN;\n}"
                 ::"r"(barrier), "r"(phase & 1) : "memory");
}

template <int COUNT> INLINE void set_registers() {
    if constexpr (COUNT > 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    if constexpr (COUNT < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// TMA. A tile is `count` tokens of one head; `runtime.py` explains its coordinates.

#define TILE "l"(&map), "r"(0), "r"((1 << 30) - count), "r"(2 * head), "r"(first + count), "r"(1 << 30)
#define AT "[%0, {%1,%2,%3,%4,%5}]"

INLINE void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void load_tile(const CUtensorMap& map, int first, int count, int head, int target, int barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%6], " AT ", [%7];"
                 ::TILE, "r"(target), "r"(barrier) : "memory");
}

INLINE void prefetch_tile(const CUtensorMap& map, int first, int count, int head) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global " AT ";" ::TILE : "memory");
}

INLINE void store_tile(const CUtensorMap& map, int first, int count, int head, int source) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group " AT ", [%6];" ::TILE, "r"(source) : "memory");
}

INLINE void add_tile(const CUtensorMap& map, int first, int count, int head, int source) {
    asm volatile("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group " AT ", [%6];"
                 ::TILE, "r"(source) : "memory");
}

INLINE void load_bytes(const void* source, int bytes, int target, int barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%0], %1, [%3];"
                 ::"l"(source), "r"(bytes), "r"(target), "r"(barrier) : "memory");
}

INLINE void prefetch_bytes(const void* source, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

INLINE void store_bytes(const void* target, int bytes, int source) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%2], %1;"
                 ::"l"(target), "r"(bytes), "r"(source) : "memory");
}

INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Sets a counter once this thread's committed stores have reached global memory.
INLINE void release(const int* counter, int value) {
    asm volatile("cp.async.bulk.wait_group 0;\nfence.proxy.async.global;\nst.release.gpu.global.b32 [%0], %1;"
                 ::"l"(counter), "r"(value) : "memory");
}

// Returns once another block has set the counter to `value` or more.
INLINE void acquire(const int* counter, int value) {
    for (int seen = 0; seen < value;) {
        asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A warpgroup's matmuls: 64 x 64 x 16, from 64 x 64 blocks with the 128-byte swizzle.

INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void await_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving the register's use across a fence or a wait.
INLINE void pin_one(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin_one(uint& x) { asm volatile("" : "+r"(x)::"memory"); }

template <int COUNT, class Register> INLINE void pin(Register* x) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin_one(x[i]);
}

// ptxas sees no pin, and would put off work on these registers until their next use. So they get one that never runs.
// Each call has a condition of its own, or the first would rule out the others.
template <int COUNT> INLINE void materialize(const void* registers, int line = __builtin_LINE()) {
    const uint* x = (const uint*)registers;
    if (gridDim.y != line) return;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("st.volatile.shared.b32 [%0], %1;" ::"r"(0), "r"(x[i]) : "memory");
    asm volatile("exit;");  // moves all this out of the way; a trap would make it spill
}

// Groups of eight rows lie 1,024 bytes apart, whichever way the block is read.
INLINE int64_t descriptor(int block, int offset) {
    int64_t bits;
    asm("mov.b64 %0, {%1,%2};" : "=l"(bits) : "r"(((uint)block >> 4) + (offset >> 4) + (64 << 16)), "r"(64 | 1 << 30));
    return bits;
}

#define FOUR(way, i) way(c[i]), way(c[i + 1]), way(c[i + 2]), way(c[i + 3])
#define SUMS(way) \
    FOUR(way, 0), FOUR(way, 4), FOUR(way, 8), FOUR(way, 12), FOUR(way, 16), FOUR(way, 20), FOUR(way, 24), FOUR(way, 28)
#define WGMMA                                                                                            \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32." KIND "." KIND " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11," \
    "%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "

template <int ADD, int TRANS_B> INLINE void wgmma(float* c, const uint* a, int b, int b_offset) {
#define RUN(way)                                                        \
    asm volatile(WGMMA "{%32,%33,%34,%35}, %36, %37, 1, 1, %38;"        \
                 : SUMS(way) : FROM(a), "l"(descriptor(b, b_offset)), "n"(ADD), "n"(TRANS_B))
    if constexpr (ADD) RUN("+f");
    else RUN("=f");
#undef RUN
}

template <int ADD, int TRANS_B, int TRANS_A>
INLINE void wgmma(float* c, int a, int a_offset, int b, int b_offset) {
#define RUN(way)                                                                                \
    asm volatile(WGMMA "%32, %33, %34, 1, 1, %35, %36;"                                         \
                 : SUMS(way)                                                                    \
                 : "l"(descriptor(a, a_offset)), "l"(descriptor(b, b_offset)), "n"(ADD), "n"(TRANS_A), "n"(TRANS_B))
    if constexpr (ADD) RUN("+f");
    else RUN("=f");
#undef RUN
}

}  // namespace ptx
