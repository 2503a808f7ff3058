// The recurrent rule, the mixer's one-token step and pool decode.
#include "stepper.cuh"

// Sequence n runs from state n of `initial` to state n of `final_states`, or with `slots` from and to slots[n].
KERNEL(32 * MOST_GROUPS) recurrent(Tokens in, States initial, States final_states, Integers slots) {
    Stepper stepper(in);
    const i64 slot = slots.data ? slots[stepper.n] : stepper.n;
    const bool shown = !slots.data || initial.holds(slot);
    initial.move<false>(stepper.state, slot, stepper.head, stepper.column);
    for (int from = 0; from < stepper.sequence.count; from += SPAN) {
        const int count = int(clamp(stepper.sequence.count - from, 0, SPAN));
        stepper.stage(from, count);
        for (int t = 0; t < count; ++t) stepper.step(from, t, shown);
    }
    final_states.move<true>(stepper.state, slot, stepper.head, stepper.column);
}
