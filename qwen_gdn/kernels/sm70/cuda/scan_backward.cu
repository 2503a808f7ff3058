// Scans the state's gradient backward and replays the state, as in scan.cuh. Both leave records for chunk_grads.cu.
#include "scan.cuh"

// The two scans are independent, so one launch runs them side by side: the slower one first. `dout` is contiguous.
KERNEL(SCAN_THREADS) scan_backward(
    Prepared in, Rows v, const float* initial, const float* peaks, const float* dout, const float* dfinal,
    const float* dpeaks, float scale, Operand* records, Floats dv, float* dinitial
) {
    if (blockIdx.x >= gridDim.x / 2) {
        scan_forward<true>(in, blockIdx.x - gridDim.x / 2, v, initial, peaks, 1.0f, {}, nullptr, records);
        return;
    }
    const WalkShared& memory = shared<WalkShared>();
    const float *c = memory.factors[SINCE_START], *e = memory.factors[UNTIL_END], *beta = memory.factors[BETA];
    Scanner<float, true> scanner(in, blockIdx.x, dout, in.heads.values * HEAD, dfinal, dpeaks);
    const int last = scanner.sequence.chunks() - 1;
    for (int chunk = last; chunk >= 0; --chunk) {
        Tile douts[2], dwritten[2] = {}, dvalues[2] = {};
        scanner.enter(chunk, chunk - 1, chunk == last, douts, scale * scanner.gain);
#pragma unroll
        for (int k = 0; k < HEAD; k += C) {
            multiply<2, C>(dwritten, along(memory.rows + C, k), scanner.operand(scanner.state + k / 16));
            scanner.record(records, chunk, DSTATE + k);
        }
        const auto dresiduals = scanner.operand(dwritten, [&](int row) { return beta[row] * e[row]; });
        multiply<2, C>(dvalues, across(memory.squares + C), dresiduals);
        multiply<2, C>(dvalues, across(memory.squares), scanner.operand(douts));
        scanner.record(records, chunk, DOUT);
        scanner.decay();
        const auto read = scanner.operand(douts, [&](int row) { return c[row]; });
        multiply<HEAD / 16, C>(scanner.state, across(memory.rows), read);
        scanner.operand(dvalues);
        scanner.record(records, chunk, DVALUES);
        scanner.emit(dv, chunk, dvalues, 1.0f / scanner.gain);
        const auto erased = scanner.operand(dvalues, [&](int row) { return -c[row]; });
        multiply<HEAD / 16, C>(scanner.state, across(memory.rows + C), erased);
    }
    scanner.finish(dinitial);
}
