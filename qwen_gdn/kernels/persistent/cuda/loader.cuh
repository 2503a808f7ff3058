// The warp that streams a block's weights and states into the ring. Nothing that it loads depends on the step's
// results, so it runs ahead of the phases by as much as the ring holds.
#include "program.cuh"

// The polls queue behind the tiles that are under way. One row was fastest with three, and eight rows with two.
INLINE int most_in_flight(int rows) { return rows > 4 ? 2 : 3; }

struct Loader {
    Ring ring, oldest;
    int room;  // for more tiles in flight

    INLINE void load_tile(const char* source, int stride, int bytes) {
        if (room == 0) wait(oldest.full(), oldest.phase), oldest.next();
        else --room;
        wait(ring.free(), ring.phase + 1);
        if (elect()) {
            expect(ring.full(), GROUP * bytes);
#pragma unroll
            for (int i = 0; i < GROUP; ++i) {
                stream_bytes(source + i * stride, bytes, ring.tile() + i * PITCH, ring.full());
            }
        }
        ring.next();
    }

    INLINE void load_group(const char* matrix, int group, int inputs) {
        const int stride = 2 * inputs;
        for (int offset = 0; offset < stride; offset += LINE) {
            load_tile(matrix + int64_t(GROUP * group) * stride + offset, stride, min(stride - offset, LINE));
        }
    }
};

// The small operands, which the other warps read for themselves, would otherwise come from memory in mid-phase.
INLINE void prefetch_operands(const Phase& phase, Share share, int lane, int slot) {
    if (phase.gains && blockIdx.x < HIDDEN / 64 && lane == 0) prefetch_line(phase.gains + 128 * blockIdx.x);
    if (!phase.taps || slot < 0) return;
    for (int group = share.first + lane % 4; group < min(share.first + share.count, CHANNELS / GROUP); group += 4) {
        prefetch_line(phase.states + 8 * (int64_t(slot) * CHANNELS + GROUP * group));
        prefetch_line(phase.taps + 8 * GROUP * group);
    }
}

INLINE void load_phases(const Program& program, int base, int lane) {
    Loader loader{{base}, {base}, most_in_flight(program.rows)};
    const int state_slot = program.slot_of(own_row()), slot = program.slot_of(lane / 4);
    for (int index = 0; index < program.count; ++index) {
        const Phase& phase = program.phases[index];
        if (phase.kind == ADVANCE) {
            if (state_slot < 0) continue;
            if (lane < 2) prefetch_line(phase.gains + 128 * lane), prefetch_line(phase.weights[lane]);
            const char* state = own_state(phase, state_slot);
            for (int i = 0; i < STATE_TILES; ++i) loader.load_tile(state + i * GROUP * LINE, LINE, LINE);
            continue;
        }
        const Share share = share_of(phase.ends[3]);
        prefetch_operands(phase, share, lane, slot);
        for (int group = share.first; group < share.first + share.count; ++group) {
            if (phase.kind == PROJECT) {
                const int matrix = (group >= phase.ends[0]) + (group >= phase.ends[1]) + (group >= phase.ends[2]);
                loader.load_group(phase.weights[matrix], group - (matrix ? phase.ends[matrix - 1] : 0), HIDDEN);
            } else if (phase.kind == GATE) {
                loader.load_group(phase.weights[0], group, HIDDEN), loader.load_group(phase.weights[1], group, HIDDEN);
            } else {
                loader.load_group(phase.weights[0], group, phase.kind == DOWN ? INNER : MIXED);
            }
        }
    }
}
