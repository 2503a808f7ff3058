// All that a chunk needs and that does not depend on the state.
//
//     D_ij = exp(g_{j+1} + ... + g_i) for i >= j        B = diag(beta)
//     A0 = inverse(I + strict_lower(K K^T) B)           A = D * A0           P = D * (lower(Q K^T) B A0)
//
// Decay is a diagonal similarity, so the inverse needs none. It is a forward substitution in fp32, and P is formed
// before anything is rounded. Each exponent is summed on its own, so no difference loses digits and g may be -inf.
#include "chunks.cuh"

struct PrepareShared {
    Operand rows[2 * C][HEAD + PER_VECTOR];  // Q, then K
    float grams[2 * C][C + 4];          // Q K^T, then K K^T
};

// A block owns one (chunk, key head), a warp one value head of its group, and a lane one column of P and A.
// `squares` is [slots, Hv, 2 C, C]: P, then A.
KERNEL(128, 3) prepare(
    Sequences sequences, Heads heads, Rows q, Rows k, Gates gates, float* factors, Operand* squares
) {
    auto& [rows, grams] = shared<PrepareShared>();
    const int slot = blockIdx.x / int(heads.keys), key_head = blockIdx.x % int(heads.keys), j = lane();
    const Chunk chunk = sequences.chunk(slot);
    if (chunk.left <= 0) return;

    Staged<T, C, HEAD, 128> queries, keys;
    queries.fetch(q.head(chunk.first, key_head), q.stride, chunk.left);
    keys.fetch(k.head(chunk.first, key_head), k.stride, chunk.left);
    queries.commit(rows);
    keys.commit(rows + C);
    __syncthreads();
    const int top = warp() / 2 * C, side = warp() % 2 * 16;
    float(*const products)[C + 4] = grams + top;
    Tile gram[2] = {};
    multiply<2, HEAD>(gram, along(rows + top), along(rows + C + side));
    each<2, 2>([&](int m, int i, int row, int column) { store<2>(products[row] + side + column, gram[m].x + i); });
    __syncthreads();

    for (int member = warp(); member < heads.group(); member += 4) {
        const int head = key_head * heads.group() + member;
        const i64 index = slot * heads.values + head;
        float g = 0.0f, beta = 0.0f;
        if (j < chunk.left) gates.read(chunk.first + j, head, g, beta);

        Operand* column = squares + index * (2 * C * C) + j;
        float written[C], exponent = 0.0f;  // this column of B A0
#pragma unroll
        for (int i = 0; i < C; ++i) {
            float solved = i == j, read = 0.0f;
#pragma unroll
            for (int m = 0; m < i; m += 4) {
                const auto qk = load<4>(grams[i] + m), kk = load<4>(grams[C + i] + m);
#pragma unroll
                for (int d = 0; d < 4; ++d) {
                    if (m + d >= i) break;
                    solved -= kk[d] * written[m + d];
                    read += qk[d] * written[m + d];
                }
            }
            written[i] = from_lane(beta, i) * solved;
            read += grams[i][i] * written[i];
            const float step = from_lane(g, i);
            if (i > j) exponent += step;
            const float decay = __expf(exponent);
            at<Operand>(column + i * C) = rounded<Operand>(decay * read);
            at<Operand>(column + (C + i) * C) = rounded<Operand>(decay * solved);
        }
        float* own = factors + index * (FACTORS * C) + j;
        at<float>(own + SINCE_START * C) = expf(running_sum(g));
        at<float>(own + UNTIL_END * C) = expf(exponent);
        at<float>(own + BETA * C) = beta;
        at<float>(own + LOG_DECAY * C) = g;
    }
}
