// Walks the state's gradient back and replays the state, as in walk.cuh. Both leave records for chunk_grads.cu.
#include "walk.cuh"

// The walks are independent, so one launch runs them side by side: the slower one first. `dout` is contiguous.
KERNEL(WALK_THREADS) scan_backward(
    Prepared in, Rows v, const float* initial, const float* peaks, const float* dout, const float* dfinal,
    const float* dpeaks, float scale, Operand* records, Floats dv, float* dinitial
) {
    if (blockIdx.x >= gridDim.x / 2) {
        walk_forward<true>(in, blockIdx.x - gridDim.x / 2, v, initial, peaks, 1.0f, {}, nullptr, records);
        return;
    }
    const WalkShared& memory = shared<WalkShared>();
    const float *c = memory.factors[SINCE_START], *e = memory.factors[UNTIL_END], *beta = memory.factors[BETA];
    Walk<float, true> walk(in, blockIdx.x, dout, in.heads.values * HEAD, dfinal, dpeaks);
    const int last = walk.sequence.chunks() - 1;
    for (int chunk = last; chunk >= 0; --chunk) {
        Tile douts[2], dwritten[2] = {}, dvalues[2] = {};
        walk.enter(chunk, chunk - 1, chunk == last, douts, scale * walk.gain);
#pragma unroll
        for (int k = 0; k < HEAD; k += C) {
            multiply<2, C>(dwritten, along(memory.rows + C, k), walk.operand(walk.state + k / 16));
            walk.record(records, chunk, DSTATE + k);
        }
        const auto dresiduals = walk.operand(dwritten, [&](int row) { return beta[row] * e[row]; });
        multiply<2, C>(dvalues, across(memory.squares + C), dresiduals);
        multiply<2, C>(dvalues, across(memory.squares), walk.operand(douts));
        walk.record(records, chunk, DOUT);
        walk.fade();
        multiply<HEAD / 16, C>(walk.state, across(memory.rows), walk.operand(douts, [&](int row) { return c[row]; }));
        walk.operand(dvalues);
        walk.record(records, chunk, DVALUES);
        walk.emit(dv, chunk, dvalues, 1.0f / walk.gain);
        const auto erased = walk.operand(dvalues, [&](int row) { return -c[row]; });
        multiply<HEAD / 16, C>(walk.state, across(memory.rows + C), erased);
    }
    walk.finish(dinitial);
}
