// The serial part of the chunked gated delta rule. A warp holds one slab of a state, [K, 16], in fp32.
//
//     forward     W = V - c * (K S)    R = A W    O = c * (Q S) + P W    S' = c_last S + K^T (beta e * R)
//     backward    dV = P^T dO + A^T (beta e * (K dS'))                   dS = c_last dS' + Q^T (c * dO) - K^T (c * dV)
//
// The four warps of a block share Q, K, P and A. Each right operand passes through a buffer of the warp's own, 32 rows
// at a time, so the block meets only to change chunks.
#pragma once
#include "chunks.cuh"

constexpr int SCAN_THREADS = 128, BLOCKS_PER_HEAD = SLABS / 4;

struct WalkShared {
    Operand rows[2 * C][HEAD + PER_VECTOR];  // Q, then K
    Operand squares[2 * C][C + PER_VECTOR];  // P, then A
    Operand buffers[4][C][SLAB + PER_VECTOR];
    float factors[FACTORS][C];
};

struct Prepared {
    Sequences sequences;
    Heads heads;
    Rows q, k;
    const float* factors;
    const Operand* squares;
};

// E is the type of the rows that drive the scan: V, or dO.
template <class E, bool READS_QUERIES> struct Scanner {
    const Prepared& in;
    const E* drive;
    i64 drive_stride, index;
    int head, column;
    Sequence sequence;
    float gain;
    Tile state[HEAD / 16];

    Staged<T, C, HEAD, SCAN_THREADS> next_queries, next_keys;
    Staged<Operand, 2 * C, C, SCAN_THREADS> next_squares;
    Pack<E, 2> next_drive[2][4];
    float next_factor;

    INLINE Scanner(const Prepared& in, int block, const E* drive, i64 stride, const float* start, const float* peaks)
        : in(in), drive(drive), drive_stride(stride), index(block / BLOCKS_PER_HEAD) {
        head = int(index) % int(in.heads.values);
        column = (block % BLOCKS_PER_HEAD * 4 + warp()) * SLAB;
        sequence = in.sequences[int(index) / int(in.heads.values)];
        gain = gain_of(peaks, index, sequence.count);
        each<HEAD / 16, 2>([&](int m, int i, int row, int offset) {
            Pack<float, 2> pair = {};
            if (start) pair = load<2>(start + (index * HEAD + row) * HEAD + column + offset);
            state[m].x[i] = gain * pair[0];
            state[m].x[i + 1] = gain * pair[1];
        });
    }

    INLINE void finish(float* end) const {
        if (!end) return;
        const float undo = 1.0f / gain;
        each<HEAD / 16, 2>([&](int m, int i, int row, int offset) {
            const float pair[2] = {undo * state[m].x[i], undo * state[m].x[i + 1]};
            store<2>(end + (index * HEAD + row) * HEAD + column + offset, pair);
        });
    }

    INLINE i64 place(int chunk) const { return (sequence.slot + chunk) * in.heads.values + head; }

    INLINE void fetch(int chunk) {
        const i64 first = sequence.start + chunk * C;
        const int live = sequence.count - chunk * C, key_head = head / in.heads.group();
        if (READS_QUERIES) next_queries.fetch(in.q.head(first, key_head), in.q.stride, live);
        next_keys.fetch(in.k.head(first, key_head), in.k.stride, live);
        next_squares.fetch(in.squares + place(chunk) * (2 * C * C), C);
        next_factor = at<float>(in.factors + place(chunk) * (FACTORS * C) + threadIdx.x);
        const E* source = drive + first * drive_stride + head * HEAD + column;
        each<2, 2>([&](int m, int i, int row, int offset) {
            next_drive[m][i / 2] = {};
            if (row < live) next_drive[m][i / 2] = load<2>(source + row * drive_stride + offset);
        });
    }

    // Puts a chunk in shared memory, and its driving rows times `factor` in `rows`. The tensor-core path fetches
    // the following chunk meanwhile; the other has no registers to spare.
    INLINE void enter(int chunk, int following, bool is_first, Tile* rows, float factor) {
        WalkShared& memory = shared<WalkShared>();
        if (is_first || !TENSOR_CORES) fetch(chunk);
        __syncthreads();
        if (READS_QUERIES) next_queries.commit(memory.rows);
        next_keys.commit(memory.rows + C);
        next_squares.commit(memory.squares);
        memory.factors[warp()][lane()] = next_factor;
        each<2>([&](int m, int i, int, int) { rows[m].x[i] = factor * next_drive[m][i / 2][i % 2]; });
        __syncthreads();
        if (TENSOR_CORES && following >= 0 && following < sequence.chunks()) fetch(following);
    }

    // Makes two tiles, each row times weight(row), the next right operand.
    template <class Weight> INLINE auto operand(const Tile* tiles, Weight weight) const {
        const auto buffer = shared<WalkShared>().buffers[warp()];
        float pairs[2][8];
        each<2>([&](int m, int i, int row, int) { pairs[m][i] = weight(row) * tiles[m].x[i]; });
        __syncwarp();
        each<2, 2>([&](int m, int i, int row, int offset) { store<2>(buffer[row] + offset, pairs[m] + i); });
        __syncwarp();
        return across(buffer);
    }

    INLINE auto operand(const Tile* tiles) const { return operand(tiles, [](int) { return 1.0f; }); }

    // Copies the latest operand to the chunk's record, from `row` on.
    INLINE void record(Operand* records, int chunk, int row) const {
        constexpr int PER_ROW = SLAB / PER_VECTOR;
        const auto buffer = shared<WalkShared>().buffers[warp()];
        Operand* target = records + ((place(chunk) * SLABS + column / SLAB) * RECORD + row) * SLAB;
#pragma unroll
        for (int i = 0; i < PER_ROW; ++i) {
            const int vector = 32 * i + lane();
            const Operand* source = buffer[vector / PER_ROW] + vector % PER_ROW * PER_VECTOR;
            at<Pack<Operand, PER_VECTOR>>(target + vector * PER_VECTOR) = load<PER_VECTOR>(source);
        }
    }

    INLINE void emit(Floats target, int chunk, const Tile* tiles, float factor) const {
        const i64 corner = (sequence.start + chunk * C) * target.stride + head * HEAD + column;
        each<2, 2>([&](int m, int i, int row, int offset) {
            const float pair[2] = {factor * tiles[m].x[i], factor * tiles[m].x[i + 1]};
            if (row < sequence.count - chunk * C) target.store_pack<2>(corner + row * target.stride + offset, pair);
        });
    }

    INLINE void decay() {
        const float through = shared<WalkShared>().factors[SINCE_START][C - 1];
        each<HEAD / 16>([&](int m, int i, int, int) { state[m].x[i] *= through; });
    }
};

// Writes `scale` times O to `o`, or with REPLAY each chunk's entering state and R to `records`.
template <bool REPLAY> INLINE void scan_forward(
    const Prepared& in, int block, Rows v, const float* initial, const float* peaks,
    float scale, Floats o, float* final_state, Operand* records
) {
    constexpr int SKIP = REPLAY ? 2 : 0;  // the tiles of O
    const WalkShared& memory = shared<WalkShared>();
    const float *c = memory.factors[SINCE_START], *e = memory.factors[UNTIL_END], *beta = memory.factors[BETA];
    Scanner<T, !REPLAY> scanner(in, block, v.data, v.stride, initial, peaks);
    for (int chunk = 0; chunk < scanner.sequence.chunks(); ++chunk) {
        Tile fresh[2], sums[4] = {};  // Q S and K S, then O and R
        scanner.enter(chunk, chunk + 1, chunk == 0, fresh, scanner.gain);
#pragma unroll
        for (int k = 0; k < HEAD; k += C) {
            const auto state = scanner.operand(scanner.state + k / 16);
            multiply<4 - SKIP, C>(sums + SKIP, along(memory.rows + 16 * SKIP, k), state);
            if (REPLAY) scanner.record(records, chunk, STATE + k);
        }
        each<2>([&](int m, int i, int row, int) {
            fresh[m].x[i] -= c[row] * sums[2 + m].x[i];
            sums[m].x[i] *= c[row];
            sums[2 + m].x[i] = 0.0f;
        });
        multiply<4 - SKIP, C>(sums + SKIP, along(memory.squares + 16 * SKIP), scanner.operand(fresh));
        if (REPLAY) {
            scanner.operand(sums + 2);
            scanner.record(records, chunk, RESIDUALS);
        } else {
            scanner.emit(o, chunk, sums, scale / scanner.gain);
        }
        scanner.decay();
        const auto written = scanner.operand(sums + 2, [&](int row) { return beta[row] * e[row]; });
        multiply<HEAD / 16, C>(scanner.state, across(memory.rows + C), written);
    }
    scanner.finish(final_state);
}
