// Number formats, and arithmetic across a warp. The build defines ELEMENT, the op's dtype, as half, bfloat or float.
#pragma once
#include "ptx.cuh"

using i64 = long long;
struct half { unsigned short bits; };
struct bfloat { unsigned short bits; };
using T = ELEMENT;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

constexpr int HEAD = 128;  // K and V
constexpr float L2_EPS = 1e-6f;
constexpr unsigned ALL_LANES = 0xffffffffu;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }

// Below SM80 there is no bf16 instruction.
INLINE unsigned round_to_bfloat(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

template <class E> INLINE float widen(E value) {
    if constexpr (SAME<E, half>) return widen_half(value.bits);
    else if constexpr (SAME<E, bfloat>) return __uint_as_float(unsigned(value.bits) << 16);
    else return float(value);
}

template <class E> INLINE E rounded(float value) {
    if constexpr (SAME<E, half>) return {round_to_half(value)};
    else if constexpr (SAME<E, bfloat>) return {(unsigned short)round_to_bfloat(value)};
    else return value;
}

// N neighbouring elements, which move in one instruction and stay packed in registers.
template <class E, int N> struct alignas(N * sizeof(E)) Pack {
    unsigned word[N * sizeof(E) / 4];

    INLINE float operator[](int i) const {
        if constexpr (SAME<E, float>) return __uint_as_float(word[i]);
        else return widen(E{(unsigned short)(word[i / 2] >> i % 2 * 16)});
    }
};

template <int N, class E> INLINE Pack<E, N> load(const E* source) { return at<Pack<E, N>>(source); }

template <int N, class E> INLINE void load(float* values, const E* source) {
    const Pack<E, N> pack = load<N>(source);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = pack[i];
}

template <int N, class E> INLINE void store(E* target, const float* values) {
    Pack<E, N> pack;
#pragma unroll
    for (int i = 0; i < int(N * sizeof(E) / 4); ++i) {
        if constexpr (SAME<E, float>) pack.word[i] = __float_as_uint(values[i]);
        else if constexpr (SAME<E, half>) pack.word[i] = round_to_halves(values[2 * i], values[2 * i + 1]);
        else pack.word[i] = round_to_bfloat(values[2 * i]) | round_to_bfloat(values[2 * i + 1]) << 16;
    }
    at<Pack<E, N>>(target) = pack;
}

// Aligned rows of the op's dtype, `stride` elements apart.
struct Rows {
    const T* data;
    i64 stride;

    INLINE const T* head(i64 token, int index) const { return data + token * stride + index * HEAD; }
};

enum Format { F32, F16, BF16, F64 };

// Rows whose dtype is known only at run time. `data` is null for an absent tensor.
struct Floats {
    void* data;
    i64 stride, format;

    template <class E, int N> INLINE void gather(float* values, i64 index) const {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = widen(at<E>((E*)data + index + i));
    }

    // N neighbours, at any alignment.
    template <int N> INLINE void get(float* values, i64 index) const {
        if (format == F32) gather<float, N>(values, index);
        else if (format == F16) gather<half, N>(values, index);
        else if (format == BF16) gather<bfloat, N>(values, index);
        else gather<double, N>(values, index);
    }

    INLINE float get(i64 index) const {
        float value;
        get<1>(&value, index);
        return value;
    }

    INLINE void set(i64 index, float value) const {
        if (format == F32) at<float>((float*)data + index) = value;
        else if (format == F16) at<half>((half*)data + index) = rounded<half>(value);
        else if (format == BF16) at<bfloat>((bfloat*)data + index) = rounded<bfloat>(value);
        else at<double>((double*)data + index) = value;
    }

    // Aligned neighbours, where the dtype is fp32 or the op's own.
    template <int N> INLINE void load_pack(float* values, i64 index) const {
        if (format == F32) load<N>(values, (float*)data + index);
        else load<N>(values, (T*)data + index);
    }

    template <int N> INLINE void store_pack(i64 index, const float* values) const {
        if (format == F32) store<N>((float*)data + index, values);
        else store<N>((T*)data + index, values);
    }
};

// An int32 or int64 tensor.
struct Integers {
    const void* data;
    i64 wide;

    INLINE i64 operator[](i64 i) const { return wide ? at<i64>((i64*)data + i) : at<int>((int*)data + i); }
};

INLINE i64 clamp(i64 value, i64 low, i64 high) { return value < low ? low : value > high ? high : value; }
INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
INLINE float from_lane(float value, int source) { return __shfl_sync(ALL_LANES, value, source); }

// The sum over each group of WIDTH neighbouring lanes, in all of them.
template <int WIDTH = 32> INLINE float lane_sum(float value) {
#pragma unroll
    for (int step = WIDTH / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

INLINE float lane_max(float value) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// The sum of a lane's value and all earlier ones, or with DIRECTION -1 all later ones.
template <int DIRECTION = 1> INLINE float running_sum(float value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const int source = lane() - DIRECTION * step;
        const float other = from_lane(value, source & 31);
        if (source >= 0 && source < 32) value += other;
    }
    return value;
}

// The dot product of two rows of 128, of which each lane holds four elements.
INLINE float row_dot(const float* x, const float* y) {
    return lane_sum(x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3]);
}

// Scales such a row to unit length. Returns the factor.
INLINE float normalise(float* x) {
    const float r = rsqrtf(row_dot(x, x) + L2_EPS);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] *= r;
    return r;
}

// Turns the gradient of the normalised row into that of the row itself: r (d - n <n, d>).
INLINE void normalise_backward(float* d, const float* row) {
    float unit[4] = {row[0], row[1], row[2], row[3]};
    const float r = normalise(unit), along = row_dot(unit, d);
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = r * (d[i] - unit[i] * along);
}
