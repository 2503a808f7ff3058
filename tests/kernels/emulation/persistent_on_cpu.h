// Stands in for the persistent kernel's instructions.cuh, on top of hopper_on_cpu.h.
//
// The blocks wait for each other, so each has a state of its own, and they take turns: a block runs until all its
// threads poll or wait. The order of the turns changes from launch to launch.
#include <sys/mman.h>

#include "hopper_on_cpu.h"

#define INLINE inline

typedef unsigned short ushort;
static float __uint_as_float(uint bits) { return __builtin_bit_cast(float, bits); }
static uint __float_as_uint(float value) { return value != value ? 0x7fffffff : __builtin_bit_cast(uint, value); }

namespace cpu {

static int rounds, posts;

template <auto FUNCTION> struct Together : Entry<FUNCTION> {
    static int run(int count, int threads, int shared_bytes, void** given, const uintptr_t* ends, int spans) {
        static int order;
        Block* blocks = (Block*)mmap(0, count * sizeof(Block), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        Entry<FUNCTION>::prepare(shared_bytes, given, ends, spans);
        for (int i = 0; i < count; ++i) {
            block = blocks + i;
            for (int thread = 0; thread < threads; ++thread) create(thread);
            start_block(threads);
        }
        ++order;
        for (int finished = 0, idle = 0; finished < count && status == FINE; ++rounds) {
            const int earlier_posts = posts;
            finished = 0;
            for (int i = 0; i < count; ++i) {
                blockIdx.x = (order * 7 + (order % 2 ? count - i : i)) % count, block = blocks + blockIdx.x;
                finished += continue_block(threads, (order + i) % 32);
            }
            idle = posts == earlier_posts ? idle + 1 : 0;
            if (idle > 3 && status == FINE) status = DEADLOCK;
        }
        munmap(blocks, count * sizeof(Block));
        return status;
    }
};

}  // namespace cpu

#define EXPORT_TOGETHER(NAME) extern "C" { void* entry = (void*)cpu::Together<NAME>::run; }

namespace ptx {

OUTLINE void peek(uint* x, const void* pointer) { memcpy(x, in_global(pointer, 16), 16); }
OUTLINE uint peek(const void* pointer) { return *(uint*)in_global(pointer, 4, 4); }
OUTLINE void post(void* pointer, uint x) { *(uint*)in_global(pointer, 4, 4) = x, ++posts; }
OUTLINE void post(void* pointer, uint x, uint y) { *(uint64_t*)in_global(pointer, 8, 8) = x | uint64_t(y) << 32, ++posts; }
static void yield() { pause(&rounds); }
static void prefetch_line(const void* pointer) { in_global(pointer, 1, 1); }
constexpr auto stream_bytes = load_bytes;
static void launch_dependents() {}
static void await_inputs() {}

}  // namespace ptx
