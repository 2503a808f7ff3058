// The forward scan of scan.cuh. A block owns one (sequence, value head, half of V).
#include "scan.cuh"

KERNEL(SCAN_THREADS) scan(
    Prepared in, Rows v, const float* initial, const float* peaks, float scale, Floats o, float* final_state
) {
    scan_forward<false>(in, blockIdx.x, v, initial, peaks, scale, o, final_state, nullptr);
}
