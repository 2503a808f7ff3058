// The instructions that this kernel needs beside those of the TileLang programs.
#include "ptx.cuh"

namespace ptx {

// Loads and stores that go to L2, where the other blocks see them. Each word arrives whole.

INLINE void peek(uint* x, const void* pointer) {
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4];" : INTO(x) : "l"(pointer) : "memory");
}

INLINE uint peek(const void* pointer) {
    uint x;
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(x) : "l"(pointer) : "memory");
    return x;
}

INLINE void post(void* pointer, uint x) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(pointer), "r"(x) : "memory");
}

INLINE void post(void* pointer, uint x, uint y) {
    asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1,%2};" ::"l"(pointer), "r"(x), "r"(y) : "memory");
}

// Comes between two rounds of polling. A GPU runs its other warps anyway.
INLINE void yield() {}

INLINE void prefetch_line(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// As `load_bytes`, for data that L2 should not keep.
INLINE void stream_bytes(const void* source, int bytes, int target, int barrier) {
    asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%2], [%0], %1, [%3], policy;\n}"
                 ::"l"(source), "r"(bytes), "r"(target), "r"(barrier) : "memory");
}

// Programmatic dependent launch; see kernels/decode/pdl.py.
INLINE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace ptx
