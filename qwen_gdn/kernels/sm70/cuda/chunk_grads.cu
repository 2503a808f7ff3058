// dQ, dK and the gates' gradients, from the records of scan_backward.cu. A block owns one (chunk, key head).
//
//     X = D * (dO R^T)      Y = -strict_lower(D * (dV R^T))       E = X * Q K^T + Y * K K^T      N = strict_lower(E) B
//     Fq = c * (dO S^T)     Fv = c * (dV S^T)                     Fr = e * (R dS'^T)             B = diag(beta)
//
//     dQ = SUM Fq + (SUM X B) K       dK = SUM (B Fr - Fv) + (SUM X B)^T Q + (SUM Y B + SUM B Y^T) K
//     dbeta = colsum E + <K, Fr>, or the equal <dV, R> / beta for a strong write, where those terms would cancel
//     dg_t = c_last <S, dS'> + sum_{i >= t} (<Q, Fq> - <K, Fv> + rowsum N - colsum N)_i + sum_{j < t} <K, B Fr>_j
//
// SUM runs over the group's value heads in fp32, and <,> is a row-wise dot. Every term of dg crosses step t and
// carries its decay, so nothing cancels when the decay is strong.
//
// Each of the eight warps owns 16 columns of the F, dQ and dK, and one tile of X (the first four) or Y.
#include "chunks.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr float STRONG_WRITE = 0.5f;

struct Terms {
    float decays[C][C + 1];
    float paths[2][C][C + 1];  // X * Q K^T, then Y * K K^T with <dV, R> on its diagonal
    float from_here[WARPS][C], written[WARPS][C], overlap[WARPS];
};

struct GradsShared {
    Operand rows[2 * C][HEAD + PER_VECTOR];  // Q, then K
    union {
        Operand slab[RECORD][SLAB + PER_VECTOR];
        Terms terms;
        Operand squares[2 * C][C + PER_VECTOR];  // SUM X B, then SUM Y B
    };
    float factors[FACTORS][C], peaks[WARPS];
};

struct GateGrads {
    Floats decay, write;
    float* parameters;  // for raw gates, [slots, 2, Hv]: each chunk's partial sums of dA_log and d dt_bias
};

// Run by one warp, with a lane for each token. `unit` undoes the gains.
INLINE void finish_gates(
    const Gates& gates, const GateGrads& grads, Chunk chunk, int slot, int head, int heads, float unit
) {
    const GradsShared& memory = shared<GradsShared>();
    const Terms& terms = memory.terms;
    const int t = lane();
    const float beta = memory.factors[BETA][t];
    float earlier = 0.0f, later = 0.0f, from_here = 0.0f, written = 0.0f, overlap = 0.0f;
    for (int other = 0; other < C; ++other) {
        if (other < t) earlier += (terms.paths[0][t][other] + terms.paths[1][t][other]) * memory.factors[BETA][other];
        if (other > t) later += terms.paths[0][other][t] + terms.paths[1][other][t];
    }
    for (int part = 0; part < WARPS; ++part) {
        from_here += terms.from_here[part][t];
        written += terms.written[part][t];
        overlap += terms.overlap[part];
    }
    // Shifted by a token: subtracting a token's own, undecayed term from an inclusive sum would cancel.
    const float previous = from_lane(beta * written, (t - 1) & 31);
    float dg = running_sum<-1>(from_here + earlier - later * beta) + running_sum(t > 0 ? previous : 0.0f);
    dg = unit * (dg + memory.factors[SINCE_START][C - 1] * overlap);
    float dbeta = unit * (beta > STRONG_WRITE ? terms.paths[1][t][t] / beta : terms.paths[0][t][t] + later + written);

    const bool live = t < chunk.left;
    const i64 token = chunk.first + t;
    if (gates.A_log.data) {
        if (!live) dg = 0.0f;
        const float dA_log = lane_sum(memory.factors[LOG_DECAY][t] * dg);
        if (live) {
            const float a = gates.decay.get(token * gates.decay.stride + head) + gates.dt_bias.get(head);
            dg *= -expf(gates.A_log.get(head)) * sigmoid(a);
            dbeta *= beta * sigmoid(-gates.write.get(token * gates.write.stride + head));
        }
        const float ddt_bias = lane_sum(dg);
        if (t < 2) at<float>(grads.parameters + (2 * i64(slot) + t) * heads + head) = t == 0 ? dA_log : ddt_bias;
    }
    if (live) {
        grads.decay.set(token * heads + head, dg);
        grads.write.set(token * heads + head, dbeta);
    }
}

KERNEL(THREADS) chunk_grads(
    Sequences sequences, Heads heads, Rows q, Rows k, Gates gates, const float* factors, const Operand* records,
    const float* peaks, const float* dpeaks, Floats dq, Floats dk, GateGrads gate_grads
) {
    GradsShared& memory = shared<GradsShared>();
    Terms& terms = memory.terms;
    const int slot = blockIdx.x / int(heads.keys), key_head = blockIdx.x % int(heads.keys);
    const Chunk chunk = sequences.chunk(slot);
    if (chunk.left <= 0) return;
    const int own = 16 * warp(), is_y = warp() / 4, top = warp() / 2 % 2 * 16, side = warp() % 2 * 16;
    const float *c = memory.factors[SINCE_START], *e = memory.factors[UNTIL_END], *beta = memory.factors[BETA];

    Staged<T, C, HEAD, THREADS> queries, keys;
    queries.fetch(q.head(chunk.first, key_head), q.stride, chunk.left);
    keys.fetch(k.head(chunk.first, key_head), k.stride, chunk.left);
    records += (slot * heads.values + key_head * heads.group()) * (SLABS * RECORD * SLAB);
    Staged<Operand, RECORD, SLAB, THREADS> next;
    next.fetch(records, SLAB);
    queries.commit(memory.rows);
    keys.commit(memory.rows + C);
    __syncthreads();
    Tile gram = {}, square_sum = {}, dqueries[2] = {}, dkeys[2] = {};
    multiply<1, HEAD>(&gram, along(memory.rows + is_y * C + top), along(memory.rows + C + side));

    for (int member = 0; member < heads.group(); ++member) {
        const int head = key_head * heads.group() + member, count = chunk.before + chunk.left;
        const i64 index = chunk.n * heads.values + head;
        const float unit = 1.0f / (gain_of(peaks, index, count) * gain_of(dpeaks, index, count));
        const float* own_factors = factors + (slot * heads.values + head) * (FACTORS * C);
        const float factor = at<float>(own_factors + threadIdx.x % (FACTORS * C));
        Tile reads[4] = {}, writes[2] = {}, square = {};  // dO S^T and dV S^T; R dS'^T; dO R^T or dV R^T
        float overlap = 0.0f;
#pragma unroll 1
        for (int slab = 0; slab < SLABS; ++slab) {
            __syncthreads();
            next.commit(memory.slab);
            __syncthreads();
            records += RECORD * SLAB;
            if (slab + 1 < SLABS || member + 1 < heads.group()) next.fetch(records, SLAB);
            multiply<4, SLAB>(reads, along(memory.slab + DOUT), along(memory.slab + STATE + own));
            multiply<2, SLAB>(writes, along(memory.slab + RESIDUALS), along(memory.slab + DSTATE + own));
            const auto gradients = along(memory.slab + DOUT + is_y * C + top);
            multiply<1, SLAB>(&square, gradients, along(memory.slab + RESIDUALS + side));
#pragma unroll
            for (int offset = 0; offset < 8; offset += PER_VECTOR) {
                const int row = threadIdx.x % HEAD, column = threadIdx.x / HEAD * 8 + offset;
                const auto state = load<PER_VECTOR>(memory.slab[STATE + row] + column);
                const auto dstate = load<PER_VECTOR>(memory.slab[DSTATE + row] + column);
#pragma unroll
                for (int i = 0; i < PER_VECTOR; ++i) overlap += state[i] * dstate[i];
            }
        }
        if (warp() < FACTORS) memory.factors[warp()][lane()] = factor;
        __syncthreads();
        float exponent = 0.0f;
#pragma unroll 8
        for (int i = 0; i < C; ++i) {
            if (i > lane()) exponent += memory.factors[LOG_DECAY][i];
            if (i % WARPS == warp()) terms.decays[i][lane()] = __expf(exponent);
        }
        __syncthreads();

        each<1>([&](int, int i, int row, int column) {
            row += top;
            column += side;
            const float sign = is_y ? -1.0f : 1.0f;
            const float x = column > row - is_y ? 0.0f : sign * terms.decays[row][column] * square.x[i];
            square_sum.x[i] += unit * beta[column] * x;
            terms.paths[is_y][row][column] = is_y && row == column ? square.x[i] : x * gram.x[i];
        });
        float from_here[4] = {}, written[4] = {};
        each<2>([&](int m, int i, int row, int column) {
            const float fq = c[row] * reads[m].x[i], fv = c[row] * reads[2 + m].x[i], fr = e[row] * writes[m].x[i];
            const float query = widen(memory.rows[row][own + column]), key = widen(memory.rows[C + row][own + column]);
            dqueries[m].x[i] += unit * fq;
            dkeys[m].x[i] += unit * (beta[row] * fr - fv);
            from_here[2 * m + i / 2 % 2] += query * fq - key * fv;
            written[2 * m + i / 2 % 2] += key * fr;
        });
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const float first = row_sum(from_here[r]), second = row_sum(written[r]);
            if (column_of(0) == 0) {
                terms.from_here[warp()][r / 2 * 16 + row_of(r % 2 * 2)] = first;
                terms.written[warp()][r / 2 * 16 + row_of(r % 2 * 2)] = second;
            }
        }
        overlap = lane_sum(overlap);
        if (lane() == 0) terms.overlap[warp()] = overlap;
        __syncthreads();
        if (warp() == 0) finish_gates(gates, gate_grads, chunk, slot, head, int(heads.values), unit);
    }

    // The two summed squares have the gradients' true size, so they need a gain of their own.
    float peak = 0.0f;
    each<1>([&](int, int i, int, int) { peak = fmaxf(peak, fabsf(square_sum.x[i])); });
    peak = lane_max(peak);
    if (lane() == 0) memory.peaks[warp()] = peak;
    __syncthreads();
    const float gain = gain_for(lane_max(memory.peaks[lane() % WARPS]), 15);
    each<1, 2>([&](int, int i, int row, int column) {
        const float pair[2] = {gain * square_sum.x[i], gain * square_sum.x[i + 1]};
        store<2>(memory.squares[is_y * C + top + row] + side + column, pair);
    });
    __syncthreads();
    Tile more_queries[2] = {}, more_keys[2] = {};
    multiply<2, C>(more_queries, along(memory.squares), across(memory.rows + C, own));
    multiply<2, C>(more_keys, along(memory.squares + C), across(memory.rows + C, own));
    multiply<2, 2 * C>(more_keys, across(memory.squares), across(memory.rows, own));
    const float undo = 1.0f / gain;
    each<2>([&](int m, int i, int, int) {
        dqueries[m].x[i] += undo * more_queries[m].x[i];
        dkeys[m].x[i] += undo * more_keys[m].x[i];
    });
    each<2, 2>([&](int m, int i, int row, int column) {
        if (row >= chunk.left) return;
        dq.store_pack<2>((chunk.first + row) * dq.stride + key_head * HEAD + own + column, dqueries[m].x + i);
        dk.store_pack<2>((chunk.first + row) * dk.stride + key_head * HEAD + own + column, dkeys[m].x + i);
    });
}
