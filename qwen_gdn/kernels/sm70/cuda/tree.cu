// Tree decode.
#include "stepper.cuh"

// Each node reads its parent's slot and writes its own. A thread only ever reads back what it wrote itself.
KERNEL(32 * MOST_GROUPS) tree(Tokens in, States pool, Integers slots, Integers parents, Integers accepted, i64 width) {
    Stepper stepper(in);
    const int nodes = int(clamp(stepper.sequence.count, 0, width));
    const i64 row = stepper.n * width;
    for (int node = 0; node < nodes; ++node) {
        const int t = node % SPAN;
        if (t == 0) stepper.stage(node, int(clamp(nodes - node, 0, SPAN)));
        const i64 parent = node == 0 ? clamp(accepted[stepper.n], 1, width) - 1 : parents[row + node];
        pool.move<false>(stepper.state, slots[row + clamp(parent, 0, width - 1)], stepper.head, stepper.column);
        stepper.step(node - t, t, true);
        pool.move<true>(stepper.state, slots[row + node], stepper.head, stepper.column);
    }
}
