// What a launch computes, how its blocks share that work, and the ring of tiles in shared memory.
//
// The build defines BLOCKS, SLOTS, MOST_PHASES, L2_EPS, and the model's HIDDEN, INNER, KEY_HEADS and VALUE_HEADS.
#pragma once
#include "instructions.cuh"

using namespace ptx;

constexpr int HEAD = 128, MIXED = VALUE_HEADS * HEAD, CHANNELS = 2 * KEY_HEADS * HEAD + MIXED;
constexpr int STATE_BYTES = 4 * HEAD * HEAD;
constexpr int WARPS = 8;  // that compute
constexpr int GROUP = 8;  // adjacent outputs, which one block computes for all rows

// `program.py` packs these two, and says what each kind of phase takes.
enum Kind { PROJECT, ADVANCE, OUTPUT, GATE, DOWN };

struct Phase {
    int kind, polls, ends[4];
    float eps;
    int wide;
    const char *weights[4], *x, *gains, *taps;
    char *states, *out, *result;
};

struct Program {
    const int* slots;
    const bool* active;
    const float* residual;
    int rows, count;
    Phase phases[MOST_PHASES];

    // -1 for a row whose states must stay as they are.
    INLINE int slot_of(int row) const { return row < rows && active[row] ? slots[row] : -1; }
};

// A block's groups in a matmul.
struct Share { int first, count; };

INLINE Share share_of(int groups) {
    const int first = groups * blockIdx.x / BLOCKS;
    return {first, int(groups * (blockIdx.x + 1) / BLOCKS) - first};
}

// A block updates the state of one head of one row.
INLINE int own_row() { return blockIdx.x / VALUE_HEADS; }
INLINE int own_head() { return blockIdx.x % VALUE_HEADS; }

INLINE char* own_state(const Phase& phase, int slot) {
    return phase.states + (int64_t(slot) * VALUE_HEADS + own_head()) * STATE_BYTES;
}

// A tile is eight lines: the weights of a group for up to 1,024 inputs, or a quarter of a state. The padding of the
// lines spares the reads their bank conflicts.
constexpr int LINE = 2048, PITCH = LINE + 64, TILE_BYTES = GROUP * PITCH, STATE_TILES = STATE_BYTES / (GROUP * LINE);
// After the ring come each warp's partial sums, its sums of squares, and the ring's barriers.
constexpr int PARTIALS = SLOTS * TILE_BYTES, SQUARES = PARTIALS + 16384, BARRIERS = SQUARES + 256;

// A place in the ring. The loader and every warp pass the same tiles in the same order.
struct Ring {
    int base, place = 0, phase = 0;

    INLINE int tile() const { return base + place * TILE_BYTES; }
    INLINE int full() const { return base + BARRIERS + 16 * place; }
    INLINE int free() const { return full() + 8; }

    INLINE void next() {
        if (++place == SLOTS) place = 0, phase ^= 1;
    }
};

// The named barriers of the warps that compute.
enum NamedBarrier { PARTIALS_READ = 1, PARTIALS_WRITTEN, OUTPUT_POSTED };

INLINE void sync_workers(NamedBarrier barrier) { sync(barrier, 32 * WARPS); }

// What one of those warps keeps from phase to phase.
struct Worker {
    const Program& program;
    Ring ring;
    int warp, lane;
    int slot, state_slot;  // of the row whose outputs this thread writes, and of the block's own row
    float residual[2];  // the block's group of the residual stream, in its first warp

    // Hands the current tile back to the loader.
    INLINE void release() {
        sync_warp();
        if (lane == 0) arrive(ring.free());
        ring.next();
    }
};

// The host fills each phase's `out` with these bits. No result has them, since the GPU writes NaN without a sign.
constexpr uint UNWRITTEN = ~0u;

INLINE bool is_unwritten(const uint* x) { return max(max(x[0], x[1]), max(x[2], x[3])) == UNWRITTEN; }

// Loads COUNT vectors of four words, the one with number i from `address(i)`. If an earlier phase writes them, it goes
// on until they are there: the data are their own flag, which saves a fence and a round trip to L2. Polling one
// vector before the others was slower, and a pause between rounds or polling only the missing ones was no faster.
template <int COUNT, class Address> INLINE void receive(uint* x, bool polls, Address address) {
    for (;; yield()) {
        bool is_missing = false;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) peek(x + 4 * i, address(i));
#pragma unroll
        for (int i = 0; i < COUNT; ++i) is_missing |= is_unwritten(x + 4 * i);
        if (!polls || !is_missing) return;
    }
}

INLINE float real(uint bits) { return __uint_as_float(bits); }
INLINE uint bits_of(float x) { return __float_as_uint(x); }
INLINE float exponential(float x) { return ptx::exp2(x * 1.4426950408889634f); }
INLINE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }
