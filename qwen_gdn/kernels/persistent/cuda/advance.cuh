// The phase that takes the block's state through one token, as decode/gdn.py does.
//
// Warp w has line w of each of the state's four tiles, which is four of its rows, and each lane four columns.
#include "program.cuh"

INLINE float sum_of_warp(float x) {
#pragma unroll
    for (int bits = 1; bits < 32; bits *= 2) x += swap(x, bits);
    return x;
}

// With a series where 1 + exp(x) would round away the whole decay of a slow head.
INLINE float softplus(float x) {
    const float small = exponential(-fabsf(x));
    const float series = small * (1 - small * (0.5f - small * (1.f / 3 - small * 0.25f)));
    return fmaxf(x, 0) + (small < 0.03f ? series : logf(1 + small));
}

// Checkpoints keep some of these parameters in fp32.
INLINE float parameter(const char* vector, int index, bool is_wide) {
    return is_wide ? ((const float*)vector)[index] : unpack(((const ushort*)vector)[index], 0);
}

struct Advance {
    enum Input { Q = 0, K = 4, V = 8, Z = 12, A = 16, B = 20 };  // where a lane's four numbers of each are in `x`
    static constexpr int ROWS = 4 * STATE_TILES;

    Worker& worker;
    const Phase& phase;
    const int head = own_head();
    char* const out = phase.out + 2 * (blockIdx.x * HEAD + 4 * worker.lane);
    uint state[ROWS][4], x[24];
    float keys[ROWS];

    INLINE float input(Input which, int i) const { return real(x[which + i]); }
    INLINE int line(const Ring& ring) const { return ring.tile() + worker.warp * PITCH; }

    INLINE int partials(int which, int warp) const {
        return worker.ring.base + PARTIALS + 512 * (which * WARPS + warp) + 16 * worker.lane;
    }

    // One of a head's gates, which came with those of three other heads.
    INLINE float gate(Input which) const {
        const bool is_odd = head % 2;
        if (head % 4 < 2) return is_odd ? input(which, 1) : input(which, 0);
        return is_odd ? input(which, 3) : input(which, 2);
    }

    INLINE void read_state() {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            if (i % 4 == 0) wait(worker.ring.full(), worker.ring.phase);
            read_words(state[i], line(worker.ring) + 512 * (i % 4) + 16 * worker.lane);
            if (i % 4 == 3) worker.release();
        }
    }

    INLINE void read_inputs() {
        const float* row = (const float*)phase.x + own_row() * (CHANNELS + MIXED + 2 * VALUE_HEADS);
        const int query = head / (VALUE_HEADS / KEY_HEADS) * HEAD + 4 * worker.lane;
        const int value = 2 * KEY_HEADS * HEAD + head * HEAD + 4 * worker.lane;
        const int gates = CHANNELS + MIXED + head / 4 * 4;
        const int places[] = {query, query + KEY_HEADS * HEAD, value, value + MIXED, gates, gates + VALUE_HEADS};
        receive<6>(x, true, [&](int i) { return row + places[i]; });
        sync_warp();
    }

    // This warp's terms of S^T q and S^T k.
    INLINE void multiply() {
        float sums[2][4] = {};
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const float query = from_lane(input(Q, i % 4), i / 4 * WARPS + worker.warp);
            keys[i] = from_lane(input(K, i % 4), i / 4 * WARPS + worker.warp);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                sums[0][j] += real(state[i][j]) * query, sums[1][j] += real(state[i][j]) * keys[i];
            }
        }
        write_words(partials(0, worker.warp), (const uint*)sums[0]);
        write_words(partials(1, worker.warp), (const uint*)sums[1]);
    }

    INLINE void sum_warps(int which, float (&sums)[4]) const {
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) {
            uint terms[4];
            read_words(terms, partials(which, warp));
#pragma unroll
            for (int j = 0; j < 4; ++j) sums[j] += real(terms[j]);
        }
    }

    INLINE float dot(Input left, Input right) const {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) sum += input(left, j) * input(right, j);
        return sum_of_warp(sum);
    }

    // Plain stores free the tiles sooner than TMA would, and measured faster.
    INLINE void write_state(float decay, const float (&written)[4]) const {
        char* const own = own_state(phase, worker.state_slot) + worker.warp * LINE + 16 * worker.lane;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            float updated[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) updated[j] = decay * real(state[i][j]) + keys[i] * written[j];
            store_words(own + i / 4 * GROUP * LINE + 512 * (i % 4), updated);
        }
    }

    INLINE void run() {
        if (worker.state_slot < 0) {
            if (own_row() < worker.program.rows && worker.warp == 0) post(out, 0, 0);
            return;
        }
        const float rate = exponential(parameter(phase.weights[0], head, phase.wide & 1));
        const float bias = parameter(phase.weights[1], head, phase.wide & 2);
        float gains[4], reads[4] = {}, erasures[4] = {}, written[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) gains[j] = parameter(phase.gains, 4 * worker.lane + j, phase.wide & 4);
        read_state();
        sync_workers(PARTIALS_READ);
        read_inputs();
        multiply();
        const float q_scale = ptx::rsqrt((dot(Q, Q) + L2_EPS) * HEAD), k_scale = ptx::rsqrt(dot(K, K) + L2_EPS);
        const float qk = dot(Q, K);
        const float decay = exponential(-rate * softplus(gate(A) + bias)), strength = sigmoid(gate(B)) * k_scale;
        sync_workers(PARTIALS_WRITTEN);
        sum_warps(1, erasures);
#pragma unroll
        for (int j = 0; j < 4; ++j) written[j] = strength * (input(V, j) - decay * k_scale * erasures[j]);
        if (worker.warp == 0) {
            sum_warps(0, reads);
            float o[4], squares = 0;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                o[j] = q_scale * (decay * reads[j] + qk * written[j]);
                squares += o[j] * o[j];
            }
            const float factor = ptx::rsqrt(sum_of_warp(squares) * (1.f / HEAD) + phase.eps);
#pragma unroll
            for (int j = 0; j < 4; ++j) o[j] *= factor * (gains[j] * input(Z, j) * sigmoid(input(Z, j)));
            post(out, pack(o[0], o[1]), pack(o[2], o[3]));
        }
        sync_workers(OUTPUT_POSTED);  // so that the output does not queue behind the state
        write_state(decay, written);
    }
};
