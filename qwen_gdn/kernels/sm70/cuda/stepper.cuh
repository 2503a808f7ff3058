// The gated delta rule a token at a time, in fp32.
//
//     S <- exp(g) S;    u = beta (v - S^T k);    S <- S + k u^T;    o = scale S^T q
//
// A warp owns a group of eight value columns of one (sequence, value head). Eight lanes share two of the columns, and
// each holds 16 of their rows: 32 i + 4 (lane % 8) + 0..3. A block has 1, 2, 4 or 8 warps, which share q and k.
#pragma once
#include "operands.cuh"

constexpr int GROUP = 8, MOST_GROUPS = 8;
constexpr int SPAN = 16;  // tokens in shared memory at once

struct RecurrentShared {
    float queries[SPAN][HEAD], keys[SPAN][HEAD], values[SPAN][MOST_GROUPS * GROUP], decays[SPAN], betas[SPAN];
};
static_assert(sizeof(RecurrentShared) <= SHARED_BYTES, "build.py gives this file too little shared memory");

OUTLINE float get_entry(Floats states, i64 index) { return states.get(index); }
OUTLINE void set_entry(Floats states, i64 index, float value) { states.set(index, value); }

// `count` states, `entries.stride` elements apart. Any other slot reads as zeros and is not written.
struct States {
    Floats entries;
    i64 count, v_first, aligned;

    INLINE bool holds(i64 slot) const { return slot >= 0 && slot < count; }

    template <bool STORE, class E> INLINE void move_rows(float (*state)[16], i64 corner) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            E* address = (E*)entries.data + corner + i / 4 * HEAD + i % 4 * 32;
            if (STORE) store<4>(address, state[i / 4] + i % 4 * 4);
            else load<4>(state[i / 4] + i % 4 * 4, address);
        }
    }

    template <bool STORE> INLINE void move(float (*state)[16], i64 slot, int head, int column) const {
        if (!holds(slot)) {
#pragma unroll
            for (int i = 0; i < 32 && !STORE; ++i) state[i / 16][i % 16] = 0.0f;
            return;
        }
        const int k_step = v_first ? 1 : HEAD, v_step = v_first ? HEAD : 1;
        const i64 corner = slot * entries.stride + head * (HEAD * HEAD) + column * v_step + lane() % 8 * 4 * k_step;
        if (aligned && v_first && entries.format == F32) {
            move_rows<STORE, float>(state, corner);
        } else if (aligned && v_first && entries.format == F16) {
            move_rows<STORE, half>(state, corner);
        } else if (aligned && v_first && entries.format == BF16) {
            move_rows<STORE, bfloat>(state, corner);
        } else if (aligned && entries.format == F32) {
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                float* address = (float*)entries.data + corner + (i / 4 * 32 + i % 4) * HEAD;
                float pair[2] = {state[0][i], state[1][i]};
                if (STORE) store<2>(address, pair);
                else load<2>(pair, address);
                state[0][i] = pair[0];
                state[1][i] = pair[1];
            }
        } else {
#pragma unroll
            for (int i = 0; i < 32; ++i) {
                const i64 index = corner + i / 16 * v_step + (i % 16 / 4 * 32 + i % 4) * k_step;
                if (STORE) set_entry(entries, index, state[i / 16][i % 16]);
                else state[i / 16][i % 16] = get_entry(entries, index);
            }
        }
    }
};

struct Tokens {
    Sequences sequences;
    Heads heads;
    Rows q, k, v;
    Gates gates;
    float scale;
    i64 l2norm;
    Floats o;
};

struct Stepper {
    const Tokens& in;
    RecurrentShared& memory = *(RecurrentShared*)shared_bytes;
    int n, head, first_column, column;
    Sequence sequence;
    float state[2][16] = {};

    INLINE Stepper(const Tokens& in) : in(in) {
        const int width = blockDim.x / 32 * GROUP, parts = HEAD / width;
        n = blockIdx.x / parts / int(in.heads.values);
        head = blockIdx.x / parts % int(in.heads.values);
        first_column = blockIdx.x % parts * width;
        column = first_column + threadIdx.x / 8 * 2;
        sequence = in.sequences[n];
    }

    // Moves a lane's 16 entries of a row to shared memory.
    INLINE void stage_row(float* target, const Pack<T, 4>* packs) const {
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < 16; ++i) squares += packs[i / 4][i % 4] * packs[i / 4][i % 4];
        const float r = in.l2norm ? rsqrtf(lane_sum<8>(squares) + L2_EPS) : 1.0f;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float scaled[4] = {r * packs[i][0], r * packs[i][1], r * packs[i][2], r * packs[i][3]};
            store<4>(target + 32 * i + lane() % 8 * 4, scaled);
        }
    }

    // Puts tokens `from` to `from + count` of the sequence in shared memory. Eight lanes take each, so that few loads
    // wait for one another.
    INLINE void stage(int from, int count) const {
        const int warps = blockDim.x / 32, key_head = head / in.heads.group(), own = lane() % 8;
        if (from > 0) __syncthreads();
        for (int first = 4 * warp(); first < count; first += 4 * warps) {
            const int t = first + lane() / 8;
            const i64 token = sequence.start + from + t;
            Pack<T, 4> query[4] = {}, key[4] = {};
            if (t < count) {
                const T* group = in.v.head(token, head) + first_column + GROUP * own;
                Pack<T, 4> values[2] = {};
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    query[i] = load<4>(in.q.head(token, key_head) + 32 * i + 4 * own);
                    key[i] = load<4>(in.k.head(token, key_head) + 32 * i + 4 * own);
                    if (i < 2 && own < warps) values[i] = load<4>(group + 4 * i);
                }
                float g, beta;
                in.gates.read(token, head, g, beta);
                if (own == 0) {
                    memory.decays[t] = in.gates.decay_is_factor ? g : expf(g);
                    memory.betas[t] = beta;
                }
#pragma unroll
                for (int i = 0; i < GROUP; ++i) memory.values[t][GROUP * own + i] = values[i / 4][i % 4];
            }
            stage_row(memory.queries[t], query);
            stage_row(memory.keys[t], key);
        }
        __syncthreads();
    }

    INLINE float dot(int j, const float* vector) const {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[i % 4] += state[j][i] * vector[i];
        return lane_sum<8>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    // Takes staged token t, which is token `from + t` of the sequence. Its output is zero unless it is `shown`.
    INLINE void step(int from, int t, bool shown) {
        float query[16], key[16], out[2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            load<4>(query + 4 * i, memory.queries[t] + 32 * i + lane() % 8 * 4);
            load<4>(key + 4 * i, memory.keys[t] + 32 * i + lane() % 8 * 4);
        }
        const float decay = memory.decays[t], beta = memory.betas[t];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const float u = beta * (memory.values[t][column - first_column + j] - decay * dot(j, key));
#pragma unroll
            for (int i = 0; i < 16; ++i) state[j][i] = fmaf(key[i], u, decay * state[j][i]);
            const float read = dot(j, query);
            out[j] = shown ? in.scale * read : 0.0f;
        }
        const i64 index = (sequence.start + from + t) * in.o.stride + head * HEAD + column;
        if (lane() % 8 == 0) in.o.store_pack<2>(index, out);
    }
};
