// The forward walk of walk.cuh. A block owns one (sequence, value head, half of V).
#include "walk.cuh"

KERNEL(WALK_THREADS) scan(
    Prepared in, Rows v, const float* initial, const float* peaks, float scale, Floats o, float* final_state
) {
    walk_forward<false>(in, blockIdx.x, v, initial, peaks, scale, o, final_state, nullptr);
}
