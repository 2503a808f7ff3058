// All that only a GPU can do. The tests replace this file to run the others on a CPU.
#ifndef QWEN_GDN_PTX
#define QWEN_GDN_PTX

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

extern __shared__ __align__(16) unsigned char shared_bytes[];

// The value of type V at an address. Every access to global memory goes through here, where the tests check it.
template <class V> INLINE V& at(const void* address) { return *(V*)address; }

INLINE float widen_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned short round_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE unsigned round_to_halves(float low, float high) {
    unsigned word;
    asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(word) : "f"(low), "f"(high));
    return word;
}

#if __CUDA_ARCH__ < 750

#define MMA_884(LAYOUTS)                                                                                      \
    asm volatile("mma.sync.aligned.m8n8k4." LAYOUTS ".f32.f16.f16.f32 "                                       \
                 "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"  \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7]) \
                 : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))

// An operand is `ALONG` if a lane's four values run along the summed axis.
template <bool A_ALONG, bool B_ALONG> INLINE void mma_884(float* c, const unsigned* a, const unsigned* b) {
    if constexpr (A_ALONG && B_ALONG) MMA_884("row.col");
    else if constexpr (A_ALONG) MMA_884("row.row");
    else if constexpr (B_ALONG) MMA_884("col.col");
    else MMA_884("col.row");
}

#else

INLINE void mma_1688(float* c, const unsigned* a, unsigned b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}

#define LOAD_MATRICES(MODE)                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory")

// Four 8 x 8 matrices from shared memory. Lane l names row l % 8 of matrix l / 8.
template <bool TRANSPOSED> INLINE void load_matrices(unsigned* words, const void* row) {
    const unsigned address = __cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
    else LOAD_MATRICES("");
}

#endif
#endif
