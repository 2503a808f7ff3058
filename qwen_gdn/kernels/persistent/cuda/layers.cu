// The decoder layers from one attention to the next, in one launch with a block on each SM.
#include "advance.cuh"
#include "loader.cuh"
#include "matmul.cuh"

constexpr int THREADS = 32 * WARPS + 128;  // the loader's warpgroup gives its registers to the others

INLINE void compute_phases(Worker& worker) {
    const Program& program = worker.program;
    for (int index = 0; index < program.count; ++index) {
        const Phase& phase = program.phases[index];
        if (phase.kind == PROJECT) {
            Matmul<PROJECT>{worker, phase}.run(index == 0);
        } else if (phase.kind == ADVANCE) {
            Advance{worker, phase}.run();
        } else if (phase.kind == OUTPUT) {
            Matmul<OUTPUT>{worker, phase}.run(index == 0);
        } else if (phase.kind == GATE) {
            Matmul<GATE>{worker, phase}.run(false);
        } else {
            Matmul<DOWN>{worker, phase}.run(false);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) persistent_layers(const __grid_constant__ Program program) {
    extern __shared__ __align__(1024) uchar shared[];
    const int base = shared_address(shared), warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    launch_dependents();
    if (threadIdx.x < SLOTS) {
        const Ring own{base, int(threadIdx.x)};
        init_barrier(own.full(), 1), init_barrier(own.free(), WARPS), publish();
    }
    sync(0, THREADS);
    if (warp < WARPS) {
        set_registers<232>();
        Worker worker{program, {base}, warp, lane, program.slot_of(lane / 4), program.slot_of(own_row())};
        compute_phases(worker);
    } else {
        set_registers<40>();
        if (warp == WARPS) load_phases(program, base, lane);
    }
}
