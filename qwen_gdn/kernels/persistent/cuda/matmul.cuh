// A phase that multiplies up to eight rows by the block's groups of weights, which wait in registers for the rows.
//
// Each warp takes 32 of every 256 inputs, and each quad of lanes one row of the batch and one line of each tile. As in
// decode/few_rows.py, a thread's 8 adjacent numbers stand for the columns that it holds in an MMA's operands. After the
// sum over the warps, warp g has group g, and each lane two outputs of its quad's row.
#include "program.cuh"

template <Kind JOB> struct Matmul {
    static constexpr bool IS_NORMED = JOB == PROJECT || JOB == GATE;
    static constexpr int INPUTS = IS_NORMED ? HIDDEN : JOB == DOWN ? INNER : MIXED, STEPS = INPUTS / 256;
    static constexpr int WEIGHTS = JOB == GATE ? 2 : 1, MOST_GROUPS = IS_NORMED ? WARPS : 1;  // matrices; groups of all

    Worker& worker;
    const Phase& phase;
    const Share share = share_of(phase.ends[3]);
    const int row = worker.lane / 4, part = worker.lane % 4, column = 32 * worker.warp + 8 * part;
    const int output = GROUP * (share.first + worker.warp) + 2 * part;
    const bool has_row = row < worker.program.rows, writes = has_row && worker.warp < share.count;
    const bool convolves = JOB == PROJECT && phase.taps && output < CHANNELS && writes;
    uint weights[MOST_GROUPS][STEPS][4] = {}, x[4 * STEPS] = {}, gains[4 * STEPS], taps[4], window[4] = {};
    float squares = 0;

    INLINE char* history() const { return phase.states + 8 * (int64_t(worker.slot) * CHANNELS + output); }

    INLINE int partials(int group, int warp) const {
        return worker.ring.base + PARTIALS + 256 * (group * WARPS + warp);
    }

    INLINE void read_weights() {
#pragma unroll
        for (int step = 0; step < (IS_NORMED ? STEPS : 0); ++step) {
            load_words(gains + 4 * step, phase.gains + 2 * (column + 256 * step));
        }
        if (convolves) load_words(taps, phase.taps + 8 * output);
        if (convolves && worker.slot >= 0) peek(window, history());
#pragma unroll
        for (int group = 0; group < MOST_GROUPS; ++group) {
            if (group >= WEIGHTS * share.count) continue;
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                if (step % 4 == 0) wait(worker.ring.full(), worker.ring.phase);
                read_words(weights[group][step], worker.ring.tile() + row * PITCH + 2 * (column + 256 * (step % 4)));
                if (step % 4 == 3 || step == STEPS - 1) worker.release();
            }
        }
    }

    // The norm's factor is the same for a whole row, so it is applied to the outputs.
    INLINE void read_rows() {
        if constexpr (IS_NORMED) {
            uint wide[8 * STEPS];
            const char* first = phase.x + 4 * (row * INPUTS + 32 * worker.warp + (phase.polls ? 4 : 8) * part);
            const int second = phase.polls ? 64 : 16;  // see `add_to_residual`
            receive<2 * STEPS>(wide, phase.polls, [=](int i) { return first + i % 2 * second + i / 2 * 1024; });
#pragma unroll
            for (int i = 0; i < 4 * STEPS; ++i) {
                const float low = real(wide[2 * i]), high = real(wide[2 * i + 1]);
                squares += low * low + high * high;
                x[i] = pack(low + low * unpack(gains[i], 0), high + high * unpack(gains[i], 1));
            }
        } else {
            const char* first = phase.x + 2 * (row * INPUTS + column);
            receive<STEPS>(x, phase.polls, [=](int i) { return first + 512 * i; });
        }
    }

    // Two groups make the 16 rows of an MMA. A lone group has four sums instead, so that its MMAs overlap.
    INLINE void multiply() {
        float sums[4][4] = {};
#pragma unroll
        for (int i = 0; i < 4 * STEPS; i += 2) {
#pragma unroll
            for (int group = 0; group < MOST_GROUPS; group += 2) {
                const uint* upper = weights[group][i / 4] + i % 4;
                if constexpr (MOST_GROUPS == 1) {
                    mma(sums[i / 2 % 4], upper[0], 0, upper[1], 0, x[i], x[i + 1]);
                } else {
                    const uint* lower = weights[group + 1][i / 4] + i % 4;
                    mma(sums[group / 2], upper[0], lower[0], upper[1], lower[1], x[i], x[i + 1]);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * MOST_GROUPS; ++i) {
            float sum = sums[i / 4][i % 4];
            if (MOST_GROUPS == 1) sum = (sum + sums[1][i]) + (sums[2][i] + sums[3][i]);
            write(partials(i / 2, worker.warp) + 4 * ((2 * part + i % 2) * GROUP + row), sum);
        }
        if (IS_NORMED) {
            squares += swap(squares, 1), squares += swap(squares, 2);
            if (part == 0) write(worker.ring.base + SQUARES + 4 * (row * WARPS + worker.warp), squares);
        }
    }

    INLINE void sum_warps(float (&y)[2][2]) const {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) {
#pragma unroll
            for (int matrix = 0; matrix < WEIGHTS; ++matrix) {
                float pair[2];
                read_pair(pair, partials(WEIGHTS * worker.warp + matrix, warp) + 8 * worker.lane);
                y[matrix][0] += pair[0], y[matrix][1] += pair[1];
            }
        }
#pragma unroll
        for (int half = 0; half < (IS_NORMED ? 2 : 0); ++half) {
            uint four[4];
            read_words(four, worker.ring.base + SQUARES + 4 * row * WARPS + 16 * half);
            total += (real(four[0]) + real(four[1])) + (real(four[2]) + real(four[3]));
        }
        const float factor = IS_NORMED ? ptx::rsqrt(total * (1.f / INPUTS) + phase.eps) : 1;
#pragma unroll
        for (int i = 0; i < 2 * WEIGHTS; ++i) y[i / 2][i % 2] *= factor;
    }

    INLINE void convolve(float (&y)[2], uint (&shifted)[4]) const {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const uint older = window[2 * i], newer = window[2 * i + 1];
            const float inputs[4] = {unpack(older, 1), unpack(newer, 0), unpack(newer, 1), y[i]};
            shifted[2 * i] = pack(inputs[0], inputs[1]), shifted[2 * i + 1] = pack(inputs[2], inputs[3]);
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < 4; ++tap) sum += inputs[tap] * unpack(taps[2 * i + tap / 2], tap % 2);
            y[i] = sum * sigmoid(sum);
        }
    }

    // In `out`, the first halves of four groups come before their second halves. So each load of a quad covers whole
    // sectors, which halves the traffic of a poll. Returns this thread's place there.
    INLINE int add_to_residual(float (&y)[2]) {
        y[0] = worker.residual[0] += y[0], y[1] = worker.residual[1] += y[1];
        return output / 32 * 32 + part / 2 * 16 + output / GROUP % 4 * 4 + part % 2 * 2;
    }

    INLINE void write_outputs() {
        float y[2][2] = {};
        sum_warps(y);
        const int start = row * GROUP * phase.ends[3];
        if (JOB == GATE) {
            const auto gated = [&](int i) { return y[0][i] * sigmoid(y[0][i]) * y[1][i]; };
            post(phase.out + 2 * (start + output), pack(gated(0), gated(1)));
            return;
        }
        uint shifted[4];
        if (convolves) convolve(y[0], shifted);
        const int place = JOB == PROJECT ? output : add_to_residual(y[0]);
        post(phase.out + 4 * (start + place), bits_of(y[0][0]), bits_of(y[0][1]));
        if (phase.result) post(phase.result + 4 * (start + output), bits_of(y[0][0]), bits_of(y[0][1]));
        if (convolves && worker.slot >= 0) store_words(history(), shifted);
    }

    INLINE void run(bool is_first) {
        read_weights();
        sync_workers(PARTIALS_READ);
        if (is_first) {
            await_inputs();
            const int group = share_of(HIDDEN / GROUP).first;
            const float* own = worker.program.residual + row * HIDDEN + GROUP * group + 2 * part;
            if (has_row && worker.warp == 0) {
                worker.residual[0] = real(peek(own)), worker.residual[1] = real(peek(own + 1));
            }
        }
        if (share.count == 0) return;
        if (has_row) read_rows();
        sync_warp();
        multiply();
        sync_workers(PARTIALS_WRITTEN);
        if (writes) write_outputs();
    }
};
