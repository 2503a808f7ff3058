// Sequences, heads and gates, as operands.py passes them.
//
// Sequence n owns the chunk slots from cu[n] / C + n up to those of the next one: at least one, and enough for its
// tokens. So the host knows the number of slots without reading cu. Boundaries are clamped to the tokens that exist.
#pragma once
#include "numbers.cuh"

constexpr int C = 32;  // tokens in a chunk: one for each lane

struct Sequence {
    i64 start, slot;
    int count;

    INLINE int chunks() const { return (count + C - 1) / C; }
};

struct Chunk {
    int n;       // the sequence
    i64 first;   // its first token
    int before;  // tokens of the sequence before it
    int left;    // tokens from it to the sequence's end; not positive in an unused slot
};

struct Sequences {
    Integers cu;  // absent for a dense batch
    i64 count, tokens, length;

    INLINE int slots_per_row() const { return length > C ? int(length + C - 1) / C : 1; }

    // Where the first sequence starts and the last one ends. The tokens outside them are padding.
    INLINE i64 start() const { return cu.data ? clamp(cu[0], 0, tokens) : 0; }
    INLINE i64 end() const { return cu.data ? clamp(cu[count], start(), tokens) : tokens; }

    INLINE Sequence operator[](int n) const {
        if (!cu.data) return {n * length, i64(n) * slots_per_row(), int(length)};
        const i64 start = clamp(cu[n], 0, tokens);
        return {start, start / C + n, int(clamp(cu[n + 1], start, tokens) - start)};
    }

    INLINE Chunk chunk(int slot) const {
        int n = cu.data ? 0 : slot / slots_per_row();
        for (int high = cu.data ? int(count) : 0; high - n > 1;) {
            const int middle = (n + high) / 2;
            if (clamp(cu[middle], 0, tokens) / C + middle <= slot) n = middle;
            else high = middle;
        }
        const Sequence sequence = (*this)[n];
        const int before = int(slot - sequence.slot) * C;
        return {n, sequence.start + before, before, before < 0 ? 0 : sequence.count - before};
    }
};

struct Heads {
    i64 keys, values;

    INLINE int group() const { return int(values) / int(keys); }
};

// g and beta themselves, or with A_log the projections a and b that they are made from.
struct Gates {
    Floats decay, write, A_log, dt_bias;
    float beta_scale;
    i64 decay_is_factor;  // `decay` holds exp(g); for the token-recurrent kernel alone

    INLINE void read(i64 token, int head, float& g, float& beta) const {
        g = decay.get(token * decay.stride + head);
        beta = write.get(token * write.stride + head);
        if (A_log.data) {
            const float x = g + dt_bias.get(head);
            g = -expf(A_log.get(head)) * (x > 20.0f ? x : log1pf(expf(x)));
            beta = beta_scale * sigmoid(beta);
        }
    }
};
