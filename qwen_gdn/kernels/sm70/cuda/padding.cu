// Writes zeros to the padding rows of a packed batch, which no other kernel visits.
#include "operands.cuh"

// A contiguous tensor of any float dtype, as 16-bit words. An absent one has a width of 0.
struct Words {
    unsigned short* data;
    i64 width;

    INLINE void zero_row(i64 row) const {
        for (i64 i = threadIdx.x; i < width; i += 256) at<unsigned short>(data + row * width + i) = 0;
    }
};

KERNEL(256) zero_padding(Sequences sequences, Words t0, Words t1, Words t2, Words t3, Words t4) {
    const i64 start = sequences.start(), covered = sequences.end() - start;
    for (i64 i = blockIdx.x; i < sequences.tokens - covered; i += gridDim.x) {
        const i64 row = i < start ? i : i + covered;
        t0.zero_row(row), t1.zero_row(row), t2.zero_row(row), t3.zero_row(row), t4.zero_row(row);
    }
}
