// The magnitudes from which the fp16 kernels choose their gains; see chunks.cuh.
#include "operands.cuh"

INLINE float larger_finite(float peak, const float* values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if (fabsf(values[i]) < 3e38f) peak = fmaxf(peak, fabsf(values[i]));
    }
    return peak;
}

// Raises peaks [N, Hv], which start at zero, to the largest magnitude in `scale` times the rows and in the state.
// A block owns one (chunk, value head). A maximum does not depend on the order, so the atomics keep results repeatable.
KERNEL(128) find_peaks(Sequences sequences, Heads heads, Floats rows, float scale, const float* state, float* peaks) {
    const int head = blockIdx.x % int(heads.values);
    const Chunk chunk = sequences.chunk(blockIdx.x / int(heads.values));
    const i64 index = chunk.n * heads.values + head;
    float values[C / 4][4] = {}, peak = 0.0f;
#pragma unroll
    for (int i = 0; i < C / 4; ++i) {
        const int t = 4 * i + warp();
        if (t < chunk.left) rows.load_pack<4>(values[i], (chunk.first + t) * rows.stride + head * HEAD + 4 * lane());
    }
#pragma unroll
    for (int i = 0; i < C / 4; ++i) peak = larger_finite(peak, values[i]);
    peak *= fabsf(scale);
    if (state && chunk.before == 0) {
        for (int i = 4 * threadIdx.x; i < HEAD * HEAD; i += 4 * 128) {
            load<4>(values[0], state + index * (HEAD * HEAD) + i);
            peak = larger_finite(peak, values[0]);
        }
    }
    peak = lane_max(peak);
    if (lane() == 0) atomicMax(&at<unsigned>(peaks + index), __float_as_uint(peak));
}
