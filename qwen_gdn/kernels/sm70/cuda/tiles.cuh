// A warp's matmuls, from shared memory into fp32 registers.
//
// There are three bodies: mma.m8n8k4 for fp16 on Volta, mma.m16n8k8 for fp16 from Turing on, and fp32 FMA for the other
// dtypes. They differ in which entries of a tile a lane holds, so the kernels ask `row_of` and `column_of`.
#pragma once
#include "numbers.cuh"

constexpr bool TENSOR_CORES = SAME<T, half>;
constexpr bool VOLTA = TENSOR_CORES && __CUDA_ARCH__ < 750;

template <bool HALF> struct OperandType { using Type = float; };
template <> struct OperandType<true> { using Type = half; };
using Operand = OperandType<TENSOR_CORES>::Type;

// Elements in 16 bytes. Rows in shared memory are padded by as much, which spreads a column over the banks.
constexpr int PER_VECTOR = 16 / sizeof(Operand);

// 16 x 16 sums. Entries i and i + 1 are neighbours in a row for even i; bit 1 of i picks one of a lane's two rows.
struct Tile { float x[8]; };

INLINE int row_of(int i) {
    if (VOLTA) return (lane() & 4) * 2 + (lane() & 16) / 4 + (lane() & 1) + (i & 2);
    return lane() / 4 + (i & 2) * 4;
}

INLINE int column_of(int i) {
    if (VOLTA) return (lane() & 10) + (i & 5);
    return lane() % 4 * 2 + (i & 1) + (i & 4) * 2;
}

// The sum over the four lanes that share a row.
INLINE float row_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 2);
    return value + __shfl_xor_sync(ALL_LANES, value, VOLTA ? 8 : 1);
}

// Calls visit(m, i, row, column) for every STEP-th entry that the lane holds of M tiles, stacked one under the other.
template <int M, int STEP = 1, class Visit> INLINE void each(Visit visit) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
        for (int i = 0; i < 8; i += STEP) visit(m, i, 16 * m + row_of(i), column_of(i));
    }
}

// An operand in shared memory. Its index is the result's row for a left operand, and its column for a right one.
template <bool IS_ALONG, int PITCH> struct View {
    static constexpr bool ALONG = IS_ALONG;
    const Operand* data;

    INLINE const Operand* entry(int index, int k) const {
        return data + (ALONG ? index * PITCH + k : k * PITCH + index);
    }
};

// The matrix from [row][column] on, summed along its rows or across them.
template <int PITCH> INLINE View<true, PITCH> along(const Operand (*rows)[PITCH], int column = 0) {
    return {rows[0] + column};
}

template <int PITCH> INLINE View<false, PITCH> across(const Operand (*rows)[PITCH], int column = 0) {
    return {rows[0] + column};
}

#if __CUDA_ARCH__ < 750

// Each eight lanes multiply one 8 x 8 quarter of the tile: bit 2 of the lane picks its rows and bit 3 its columns.
struct Fragment { unsigned word[8]; };

template <int SIDE, class V> INLINE Fragment load_fragment(V view, int index, int k) {
    constexpr int COUNT = V::ALONG ? 8 : 4;
    Fragment fragment;
    index += (lane() >> (2 + SIDE) & 1) * 8 + lane() / 16 * 4;
#pragma unroll
    for (int step = 0; step < 16; step += COUNT) {
        const int own = lane() % 4;
        const auto pack = load<COUNT>(V::ALONG ? view.entry(index + own, k + step) : view.entry(index, k + step + own));
#pragma unroll
        for (int i = 0; i < COUNT / 2; ++i) fragment.word[step / 2 + i] = pack.word[i];
    }
    return fragment;
}

template <class L, class R> INLINE void multiply_fragments(Tile& sum, const Fragment& a, const Fragment& b) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) mma_884<L::ALONG, R::ALONG>(sum.x, a.word + i, b.word + i);
}

#else

// Bit 0 of a word's number picks the half of the index, and bit 1 that of the summed axis.
struct Fragment { unsigned word[4]; };

template <int SIDE, class V> INLINE Fragment load_fragment(V view, int index, int k) {
    Fragment fragment;
    index += lane() & 8;
    k += lane() / 16 * 8;
    const int own = lane() % 8;
    load_matrices<!V::ALONG>(fragment.word, V::ALONG ? view.entry(index + own, k) : view.entry(index, k + own));
    return fragment;
}

template <class L, class R> INLINE void multiply_fragments(Tile& sum, const Fragment& a, const Fragment& b) {
#pragma unroll
    for (int i = 0; i < 4; ++i) mma_1688(sum.x + i % 2 * 4, a.word + (i & 2), b.word[i]);
}

#endif

// values[j][0..3] = view(index + j, k..k + 3) for j < COUNT.
template <int COUNT, class V> INLINE void load_terms(float (*values)[4], V view, int index, int k) {
    if constexpr (V::ALONG) {
#pragma unroll
        for (int j = 0; j < COUNT; ++j) load<4>(values[j], view.entry(index + j, k));
    } else {
#pragma unroll
        for (int d = 0; d < 4; ++d) {
            const auto pack = load<COUNT>(view.entry(index, k + d));
#pragma unroll
            for (int j = 0; j < COUNT; ++j) values[j][d] = pack[j];
        }
    }
}

// sums[0..M) += left [16 M, DEPTH] times right [DEPTH, 16].
template <int M, int DEPTH, class L, class R> INLINE void multiply(Tile* sums, L left, R right) {
    if constexpr (TENSOR_CORES) {
#pragma unroll
        for (int k = 0; k < DEPTH; k += 16) {
            const Fragment b = load_fragment<1>(right, 0, k);
#pragma unroll
            for (int m = 0; m < M; ++m) multiply_fragments<L, R>(sums[m], load_fragment<0>(left, 16 * m, k), b);
        }
    } else {
#pragma unroll 1
        for (int k = 0; k < DEPTH; k += 4) {
            float b[4][4];
            load_terms<2>(b, right, column_of(0), k);
            load_terms<2>(b + 2, right, column_of(4), k);
#pragma unroll
            for (int r = 0; r < 2 * M; ++r) {
                float a[1][4];
                load_terms<1>(a, left, r / 2 * 16 + row_of(r % 2 * 2), k);
#pragma unroll
                for (int term = 0; term < 16; ++term) {
                    const int d = term / 4, j = term % 4;
                    sums[r / 2].x[r % 2 * 2 + j % 2 + j / 2 * 4] += a[0][d] * b[j][d];
                }
            }
        }
    }
}

// A matrix on its way from global to shared memory. It waits in registers, as these GPUs have no asynchronous copy.
template <class E, int ROWS, int COLUMNS, int THREADS> struct Staged {
    static constexpr int PER_ROW = COLUMNS / PER_VECTOR, STEP = THREADS / PER_ROW, COUNT = (ROWS + STEP - 1) / STEP;
    Pack<E, PER_VECTOR> vectors[COUNT];

    // Rows from `live` on become zeros.
    INLINE void fetch(const E* source, i64 stride, int live = ROWS) {
        const int row = threadIdx.x / PER_ROW;
        source += row * stride + threadIdx.x % PER_ROW * PER_VECTOR;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            vectors[i] = {};
            if (row + i * STEP < live) vectors[i] = load<PER_VECTOR>(source + i * STEP * stride);
        }
    }

    INLINE void commit(Operand (*rows)[COLUMNS + PER_VECTOR]) const {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const int row = threadIdx.x / PER_ROW + i * STEP;
            if (ROWS % STEP != 0 && row >= ROWS) break;
            Operand* target = rows[row] + threadIdx.x % PER_ROW * PER_VECTOR;
            if constexpr (SAME<E, Operand>) {
                at<Pack<E, PER_VECTOR>>(target) = vectors[i];
            } else {
                const float values[4] = {vectors[i][0], vectors[i][1], vectors[i][2], vectors[i][3]};
                store<4>(target, values);
            }
        }
    }
};
