// The mixer's causal convolution, SiLU, and the L2 norm of q and k.
//
//     p_t = w_0 x_{t-3} + w_1 x_{t-2} + w_2 x_{t-1} + w_3 x_t      s = silu(p)      out = s, normalised for q and k
//     dp = silu'(p) ds        dx_t = sum_j w_j dp_{t+3-j}          dw_j = sum_t dp_t x_{t-3+j}
//
// A warp handles one chunk of one head; a lane keeps the weights and last four inputs of four channels. Before a
// sequence's start stands its convolution state, or zeros.
#include "operands.cuh"

constexpr int AHEAD = 4;  // rows loaded at once

struct Convolution {
    Sequences sequences;
    Heads heads;
    i64 slots;
    Rows x;
    Floats weight, history;  // [channels, 4] and [N, channels, 4]

    INLINE int row_heads() const { return int(2 * heads.keys + heads.values); }
};

struct Window {
    const Convolution& in;
    int slot, head, channel, channels;
    Chunk chunk;
    float weights[4][4], seen[4][4] = {};  // by channel, newest last

    INLINE Window(const Convolution& in) : in(in) {
        const unsigned index = blockIdx.x * 4 + warp();
        slot = index / in.row_heads();
        head = index % in.row_heads();
        channel = head * HEAD + 4 * lane();
        channels = in.row_heads() * HEAD;
    }

    // Fills the window with what comes before the chunk. False if the warp has nothing to do.
    INLINE bool open() {
        chunk = in.sequences.chunk(slot);
        if (chunk.left <= 0 && chunk.before != 0) return false;
        in.weight.get<16>(weights[0], 4 * channel);
        if (chunk.before > 0) {
#pragma unroll
            for (int t = -4; t < 0; ++t) push(input(t));
        } else if (in.history.data) {
            in.history.get<16>(seen[0], state_index());
        }
        return true;
    }

    INLINE i64 state_index() const { return 4 * (i64(chunk.n) * channels + channel); }
    INLINE i64 row_index(int t) const { return (chunk.first + t) * channels + channel; }
    INLINE bool normalised() const { return head < 2 * in.heads.keys; }

    INLINE Pack<T, 4> input(int t) const {
        Pack<T, 4> row = {};
        if (t < chunk.left) row = load<4>(in.x.head(chunk.first + t, head) + 4 * lane());
        return row;
    }

    INLINE void push(Pack<T, 4> row) {
#pragma unroll
        for (int i = 0; i < 16; ++i) seen[i / 4][i % 4] = i % 4 == 3 ? row[i / 4] : seen[i / 4][(i + 1) % 4];
    }

    INLINE float sum(int c) const {
        const float *w = weights[c], *x = seen[c];
        return w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3];
    }
};

KERNEL(128) conv(Convolution in, T* out, T* new_history) {
    Window window(in);
    if (window.slot >= in.slots || !window.open()) return;
    const int count = int(clamp(window.chunk.left, 0, C));
    for (int from = 0; from < count; from += AHEAD) {
        Pack<T, 4> rows[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) rows[i] = window.input(from + i);
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (from + i >= count) break;
            window.push(rows[i]);
            float s[4];
#pragma unroll
            for (int c = 0; c < 4; ++c) s[c] = window.sum(c) * sigmoid(window.sum(c));
            if (window.normalised()) normalise(s);
            store<4>(out + window.row_index(from + i), s);
        }
    }
    if (new_history && window.chunk.left <= C) {
#pragma unroll
        for (int c = 0; c < 4; ++c) store<4>(new_history + window.state_index() + 4 * c, window.seen[c]);
    }
}

// `dout` is contiguous. `dweights` [slots, channels, 4] takes each chunk's partial sum of dw.
KERNEL(128) conv_backward(
    Convolution in, const float* dout, const float* dnew_history, T* dx, float* dweights, float* dhistory
) {
    Window window(in);
    if (window.slot >= in.slots) return;
    float dw[4][4] = {}, pending[4][4] = {};  // the second holds dx of the window's four tokens, so far
    if (window.open()) {
        const int left = window.chunk.left, count = int(clamp(left, 0, C));
        Pack<T, 4> next_row = {};
        Pack<float, 4> next_dout = {};
        // Token t completes dx of token t - 3. Step -1 has no token; it reaches the oldest column of the state.
        for (int t = -1; t < count + 3; ++t) {
            const Pack<T, 4> row = next_row;
            float d[4] = {next_dout[0], next_dout[1], next_dout[2], next_dout[3]}, done[4];
            next_row = window.input(t + 1);
            if (t + 1 < left) next_dout = load<4>(dout + window.row_index(t + 1));
            if (t >= 0 && t < left) {
                window.push(row);
                float s[4], slope[4];
#pragma unroll
                for (int c = 0; c < 4; ++c) {
                    const float p = window.sum(c), open = sigmoid(p);
                    s[c] = p * open;
                    slope[c] = open + s[c] * (1.0f - open);
                }
                if (window.normalised()) normalise_backward(d, s);
#pragma unroll
                for (int i = 0; i < 16; ++i) {
                    const int c = i / 4, j = i % 4;
                    pending[c][j] += slope[c] * d[c] * window.weights[c][j];
                    if (t < count) dw[c][j] += slope[c] * d[c] * window.seen[c][j];
                }
            }
            const int token = t - 3, kept_as = token - left + 4;
#pragma unroll
            for (int c = 0; c < 4; ++c) {
                done[c] = pending[c][0];
                const i64 kept = window.state_index() + 4 * c + kept_as;
                if (dnew_history && kept_as >= 0) done[c] += at<float>(dnew_history + kept);
#pragma unroll
                for (int j = 0; j < 4; ++j) pending[c][j] = j < 3 ? pending[c][(j + 1) % 4] : 0.0f;
            }
            if (token >= 0) {
                store<4>(dx + window.row_index(token), done);
            } else if (dhistory && window.chunk.before == 0) {
#pragma unroll
                for (int c = 0; c < 4; ++c) at<float>(dhistory + window.state_index() + 4 * c + token + 4) = done[c];
            }
        }
    }
    dweights += 4 * (i64(window.slot) * window.channels + window.channel);
#pragma unroll
    for (int c = 0; c < 4; ++c) store<4>(dweights + 4 * c, dw[c]);
}
