"""The kernels, in TileLang. Only the compiler's process imports these modules.

They are written for single threads, with each warp's role spelled out; `ptx.cuh` has Hopper's instructions.
"""
