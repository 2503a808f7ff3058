// The mixer's gated RMS norm, and the L2 norm of a rule that is asked for one. A row is one head of one token.
//
//     n = r o,  r = rsqrt(mean(o^2) + eps)        y = w n gate(z)
//     dn = w gate(z) dy       do = r (dn - n mean(n dn))       dz = w n gate'(z) dy       dw = sum n gate(z) dy
//
// A warp takes `span` rows in turn, and a lane four of their columns. All but the `Rows` are contiguous.
#include "operands.cuh"

struct RowSpan {
    i64 rows, heads, span;

    INLINE i64 index() const { return i64(blockIdx.x) * 4 + warp(); }

    // Calls visit(offset of the lane's columns in a contiguous tensor, their address in `strided`) for each row.
    template <class Visit> INLINE void each(Rows strided, Visit visit) const {
        const i64 first = index() * span;
        const int count = int(clamp(rows - first, 0, span));
        i64 token = first / heads;
        int head = int(first - token * heads);
        for (int i = 0; i < count; ++i) {
            visit((first + i) * HEAD + 4 * lane(), strided.head(token, head) + 4 * lane());
            if (++head == heads) head = 0, ++token;
        }
    }
};

struct GatedNorm {
    RowSpan rows;
    const float* o;
    Rows z;
    Floats weight;
    float eps;
    i64 silu;  // else the gate is a sigmoid

    // Returns r.
    INLINE float read(float* n, i64 offset) const {
        load<4>(n, o + offset);
        const float r = rsqrtf(row_dot(n, n) / HEAD + eps);
#pragma unroll
        for (int i = 0; i < 4; ++i) n[i] *= r;
        return r;
    }
};

KERNEL(128) gated_norm(GatedNorm in, T* y) {
    float w[4];
    in.weight.get<4>(w, 4 * lane());
    in.rows.each(in.z, [&](i64 offset, const T* gate_inputs) {
        const auto z = load<4>(gate_inputs);
        float n[4];
        in.read(n, offset);
#pragma unroll
        for (int i = 0; i < 4; ++i) n[i] *= w[i] * sigmoid(z[i]) * (in.silu ? z[i] : 1.0f);
        store<4>(y + offset, n);
    });
}

// `dweights` [warps, V] takes each warp's partial sum of dw. Padding rows are skipped, as their o was never written.
KERNEL(128) gated_norm_backward(GatedNorm in, Sequences sequences, const T* dy, float* dout, T* dz, float* dweights) {
    const i64 start = sequences.start() * in.rows.heads * HEAD, end = sequences.end() * in.rows.heads * HEAD;
    float w[4], dw[4] = {};
    in.weight.get<4>(w, 4 * lane());
    in.rows.each(in.z, [&](i64 offset, const T* gate_inputs) {
        if (offset < start || offset >= end) return;
        const auto z = load<4>(gate_inputs), d = load<4>(dy + offset);
        float n[4], dn[4], dgate[4];
        const float r = in.read(n, offset);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float open = sigmoid(z[i]), gate = in.silu ? z[i] * open : open;
            dn[i] = w[i] * gate * d[i];
            dgate[i] = w[i] * n[i] * d[i] * (gate * (1.0f - open) + (in.silu ? open : 0.0f));
            dw[i] += n[i] * gate * d[i];
        }
        const float mean = row_dot(n, dn) / HEAD;
#pragma unroll
        for (int i = 0; i < 4; ++i) dn[i] = r * (dn[i] - n[i] * mean);
        store<4>(dout + offset, dn);
        store<4>(dz + offset, dgate);
    });
    store<4>(dweights + in.rows.index() * HEAD + 4 * lane(), dw);
}

KERNEL(128) l2norm(RowSpan rows, Rows x, T* out) {
    rows.each(x, [&](i64 offset, const T* source) {
        float row[4];
        load<4>(row, source);
        normalise(row);
        store<4>(out + offset, row);
    });
}

KERNEL(128) l2norm_backward(RowSpan rows, Rows x, const float* dout, T* dx) {
    rows.each(x, [&](i64 offset, const T* source) {
        float row[4], d[4];
        load<4>(row, source);
        load<4>(d, dout + offset);
        normalise_backward(d, row);
        store<4>(dx + offset, d);
    });
}
