// Dequantizes weights, and multiplies them with a few rows. `Quantization` in descriptors.py describes the formats.
//
//     W[n, k] = value(code[n, k]) scale[n / height, k / width]        y[m, n] = sum over k of x[m, k] W[n, k]
//
// A lane takes a piece of a row of W, whose codes share a scale, and the lanes of a warp take neighbouring pieces.
// The decoders pass through subnormal numbers, so this file must not be compiled to flush them to zero.
#include "numbers.cuh"

// FP8_BYTES is fp8 whose rows or blocks are not multiples of 16 wide, so that a piece is one code.
enum Encoding { FP8, FP8_BYTES, INT4, NVFP4 };

constexpr int WARPS = 2;
constexpr int WARP_OUTPUTS = 4;  // of the GEMV; they share each load and conversion of x

// The e4m3 number in the top byte. With its bits moved into an fp32 number, it is 2^120 times too small.
INLINE float widen_e4m3(unsigned bits) {
    const float value = __uint_as_float(int(bits) >> 4 & 0x87f00000u) * 0x1p120f;
    return fabsf(value) == 480.0f ? __uint_as_float(0x7fffffffu) : value;  // the last code is NaN
}

// Likewise the e2m1 number in the top nibble.
INLINE float widen_e2m1(unsigned bits) { return __uint_as_float(int(bits) >> 6 & 0x81c00000u) * 0x1p126f; }

constexpr float INT4_UNIT = 0x1p-22f;

// Nibble i less the zero point, in units of INT4_UNIT. Masked where it lies, a nibble q is the number q 2^(4i - 149).
INLINE float widen_int4(unsigned word, int i, float zero_point) {
    if (i >= 6) word >>= 8, i -= 2;  // these lie in the exponent
    return fmaf(__uint_as_float(word & 15u << 4 * i), 0x1p127f / (1 << 4 * i), zero_point * -INT4_UNIT);
}

// A matrix, or a stack of them. Every tensor is contiguous, and a stack has fewer than 2^32 rows.
struct Weights {
    i64 encoding;
    const unsigned char* codes;
    i64 rows, outputs, inputs;  // `rows` counts those of the whole stack
    i64 height, width, row_blocks;
    Floats scales;  // nvfp4 has bytes here, whatever the format says
    const unsigned char* zero_points;
    const float* global_scales;
    i64 global_rows;  // the rows that share a global scale
};

// One row of the weights, in pieces of COUNT codes.
template <Encoding ENCODING, int COUNT> struct Row {
    static constexpr int WIDTH = COUNT, BITS = ENCODING == INT4 || ENCODING == NVFP4 ? 4 : 8;
    static constexpr int WORDS = (COUNT * BITS + 31) / 32;

    // Nothing in it is converted yet, so its loads need not have arrived.
    struct Piece {
        Pack<unsigned, WORDS> codes;
        unsigned scale, scale_tail, zero_point;  // the scale's upper 16 bits, and the lower 16 of an fp32 one
    };

    const unsigned char* codes;
    i64 first_scale;
    float global_scale;

    INLINE void find(const Weights& w, unsigned row) {
        const unsigned matrix = row / unsigned(w.outputs), output = row % unsigned(w.outputs);
        codes = w.codes + row * (w.inputs * BITS / 8);
        first_scale = (matrix * w.row_blocks + output / unsigned(w.height)) * w.scales.stride;
        if constexpr (ENCODING == NVFP4) global_scale = at<float>(w.global_scales + row / unsigned(w.global_rows));
    }

    INLINE Piece fetch(const Weights& w, unsigned column) const {
        const i64 index = first_scale + column / (ENCODING == NVFP4 ? 16 : unsigned(w.width));
        Piece piece;
        if constexpr (ENCODING == FP8_BYTES) piece.codes.word[0] = at<unsigned char>(codes + column);
        else piece.codes = at<Pack<unsigned, WORDS>>(codes + column / (8 / BITS));
        if constexpr (ENCODING == NVFP4) {
            piece.scale = at<unsigned char>((unsigned char*)w.scales.data + index);
        } else {  // a branch on the scales' dtype would keep the rows' loads apart
            const int is_wide = w.scales.format == F32;
            const unsigned short* scale = (unsigned short*)w.scales.data + (index << is_wide);
            piece.scale = at<unsigned short>(scale + is_wide), piece.scale_tail = at<unsigned short>(scale);
        }
        if constexpr (ENCODING == INT4) piece.zero_point = w.zero_points ? at<unsigned char>(w.zero_points + index) : 8;
        return piece;
    }

    // The values are exact.
    INLINE static void decode(const Piece& piece, float* values) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const unsigned word = piece.codes.word[i * BITS / 32], on_top = word << (32 - BITS - i * BITS % 32);
            if constexpr (ENCODING == INT4) values[i] = widen_int4(word, i % 8, piece.zero_point);
            else values[i] = ENCODING == NVFP4 ? widen_e2m1(on_top) : widen_e4m3(on_top);
        }
    }

    // The factor that makes those values the weights.
    INLINE float scale(const Weights& w, const Piece& piece) const {
        if constexpr (ENCODING == NVFP4) {
            return widen_e4m3(piece.scale << 24) * global_scale;
        } else {
            const float as_half = widen_half(piece.scale);
            const float as_float = __uint_as_float(piece.scale << 16 | piece.scale_tail * (w.scales.format == F32));
            return (w.scales.format == F16 ? as_half : as_float) * (ENCODING == INT4 ? 1 / INT4_UNIT : 1);
        }
    }
};

constexpr int VECTOR = 16 / sizeof(T);  // the elements in the widest access

template <class R> INLINE void expand_row(const Weights& w, i64 index, T* out) {
    constexpr int WIDTH = R::WIDTH;
    R row;
    row.find(w, index);
    for (unsigned column = lane() * WIDTH; column < w.inputs; column += 32 * WIDTH) {
        const auto piece = row.fetch(w, column);
        const float scale = row.scale(w, piece);
        float values[WIDTH];
        R::decode(piece, values);
        T* target = out + index * w.inputs + column;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) values[i] *= scale;
        if constexpr (WIDTH == 1) at<T>(target) = rounded<T>(values[0]);
#pragma unroll
        for (int i = 0; i + VECTOR <= WIDTH; i += VECTOR) store<VECTOR>(target + i, values + i);
    }
}

// A warp expands one row into `out` [rows, inputs]. Its stores outweigh its loads, so a piece is one 16-bit vector.
KERNEL(32 * WARPS) dequantize(Weights w, T* out) {
    const i64 index = i64(blockIdx.x) * WARPS + warp();
    if (index >= w.rows) return;
    if (w.encoding == FP8) expand_row<Row<FP8, 8>>(w, index, out);
    else if (w.encoding == INT4) expand_row<Row<INT4, 8>>(w, index, out);
    else if (w.encoding == NVFP4) expand_row<Row<NVFP4, 8>>(w, index, out);
    else expand_row<Row<FP8_BYTES, 1>>(w, index, out);
}

// A warp computes WARP_OUTPUTS outputs for TOKENS rows of x. Past either end, it repeats the last and stores nothing.
// It loads each piece one turn ahead. Blocks that read the same codes are neighbours, and share the L2 cache.
template <int TOKENS, class R> INLINE void multiply_tile(const Weights& w, const T* x, i64 tokens, T* y) {
    constexpr int WIDTH = R::WIDTH;
    const unsigned tiles = (tokens + TOKENS - 1) / TOKENS, inputs = w.inputs;
    const i64 first_token = blockIdx.x % tiles * TOKENS;
    const i64 first_output = (blockIdx.x / tiles * WARPS + warp()) * WARP_OUTPUTS;
    R rows[WARP_OUTPUTS];
    typename R::Piece next[WARP_OUTPUTS];
    float sums[WARP_OUTPUTS][TOKENS] = {};
    unsigned column = lane() * WIDTH;
#pragma unroll
    for (int n = 0; n < WARP_OUTPUTS; ++n) {
        rows[n].find(w, clamp(first_output + n, 0, w.outputs - 1));
        next[n] = rows[n].fetch(w, column < inputs ? column : 0);
    }
#pragma unroll 1
    for (; column < inputs; column += 32 * WIDTH) {
        typename R::Piece pieces[WARP_OUTPUTS];
        float scales[WARP_OUTPUTS];
#pragma unroll
        for (int n = 0; n < WARP_OUTPUTS; ++n) pieces[n] = next[n], scales[n] = rows[n].scale(w, next[n]);
        const unsigned ahead = column + 32 * WIDTH < inputs ? column + 32 * WIDTH : column;
#pragma unroll
        for (int n = 0; n < WARP_OUTPUTS; ++n) next[n] = rows[n].fetch(w, ahead);
        float activations[TOKENS][WIDTH];
#pragma unroll
        for (int m = 0; m < TOKENS; ++m) {
            const T* source = x + clamp(first_token + m, 0, tokens - 1) * inputs + column;
            if constexpr (WIDTH == 1) activations[m][0] = widen(at<T>(source));
#pragma unroll
            for (int i = 0; i + VECTOR <= WIDTH; i += VECTOR) load<VECTOR>(activations[m] + i, source + i);
        }
#pragma unroll
        for (int n = 0; n < WARP_OUTPUTS; ++n) {
            float values[WIDTH];
            R::decode(pieces[n], values);
#pragma unroll
            for (int m = 0; m < TOKENS; ++m) {
                float sum = 0.0f;
#pragma unroll
                for (int i = 0; i < WIDTH; ++i) sum = fmaf(values[i], activations[m][i], sum);
                sums[n][m] = fmaf(sum, scales[n], sums[n][m]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < WARP_OUTPUTS * TOKENS; ++i) {
        const T sum = rounded<T>(lane_sum(sums[i % WARP_OUTPUTS][i / WARP_OUTPUTS]));
        const i64 token = first_token + i / WARP_OUTPUTS, output = first_output + i % WARP_OUTPUTS;
        if (lane() == i && token < tokens && output < w.outputs) at<T>(y + token * w.outputs + output) = sum;
    }
}

template <int TOKENS> INLINE void multiply(const Weights& w, const T* x, i64 tokens, T* y) {
    if (w.encoding == FP8) multiply_tile<TOKENS, Row<FP8, 16>>(w, x, tokens, y);
    else if (w.encoding == INT4) multiply_tile<TOKENS, Row<INT4, 16>>(w, x, tokens, y);
    else if (w.encoding == NVFP4) multiply_tile<TOKENS, Row<NVFP4, 16>>(w, x, tokens, y);
    else multiply_tile<TOKENS, Row<FP8_BYTES, 1>>(w, x, tokens, y);
}

// x is [tokens, inputs] and y is [tokens, outputs]. Both kernels sum in one order, so a row's bits depend on no other.
KERNEL(32 * WARPS) gemv(Weights w, const T* x, i64 tokens, T* y) { multiply<1>(w, x, tokens, y); }
KERNEL(32 * WARPS) gemv_4_rows(Weights w, const T* x, i64 tokens, T* y) { multiply<4>(w, x, tokens, y); }
