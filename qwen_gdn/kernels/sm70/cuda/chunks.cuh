// The buffers that the chunked kernels pass to each other. chunked.py allocates them.
#pragma once
#include "operands.cuh"
#include "tiles.cuh"

// The rows of `factors` [slots, Hv, FACTORS, C], with G the running sum of g in the chunk. Past its end g = beta = 0.
enum Factor {
    SINCE_START,  // c = exp(G)
    UNTIL_END,    // e = exp(G_last - G)
    BETA,
    LOG_DECAY,
    FACTORS
};

// A warp of a scan owns a slab: 16 value columns. For the backward pass it records [slots, Hv, SLABS, RECORD, SLAB].
constexpr int SLAB = 16, SLABS = HEAD / SLAB;
enum Record {
    STATE = 0,      // S, as it enters the chunk
    DSTATE = HEAD,  // dS', the gradient of the state that leaves it
    DOUT = 2 * HEAD,
    DVALUES = DOUT + C,
    RESIDUALS = DVALUES + C,
    RECORD = RESIDUALS + C
};

// The power of two that brings `peak` to just under 2^EXPONENT. Only fp16 operands need one.
INLINE float gain_for(float peak, int exponent) {
    if (!TENSOR_CORES) return 1.0f;
    const int shift = exponent - (int(__float_as_uint(peak) >> 23 & 255) - 126);
    return __uint_as_float(unsigned(127 + clamp(shift, -60, 60)) << 23);
}

// The op is linear in (v, S) and in (dO, dS), so each pair is scaled into fp16's range, by sequence and head. A state
// can grow by one value for each token: the headroom is the sequence's length, and at least 2^8.
INLINE float gain_of(const float* peaks, i64 index, int tokens) {
    if (!TENSOR_CORES) return 1.0f;
    return gain_for(at<float>(peaks + index), 15 - (32 - __clz(tokens | 255)));
}

template <class Shared> INLINE Shared& shared() {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "build.py gives this file too little shared memory");
    return *(Shared*)shared_bytes;
}
