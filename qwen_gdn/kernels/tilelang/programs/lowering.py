"""Turns a program into CUDA C++, which needs `ptx.cuh` and no other header."""

import inspect
import re
from typing import Any, NamedTuple

import tilelang
from tilelang import tvm
from tvm.script.ir_builder import IRBuilder

from qwen_gdn.kernels.tilelang.programs import backward, chain, scan, summary, sums

# The programs place their own barriers, bounds checks and buffers.
_PASSES = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_loop_unswitching": True,
    "tl.disable_data_race_check": True,
    "tl.disable_buffer_init_check": True,
    "tirx.disable_storage_rewrite": True,
    "tirx.disable_vectorize": True,
    "tirx.disable_cse_tir": True,
}
# These ask a solver about every condition, for over a minute a kernel, and leave nothing that NVRTC would not do.
_SKIPPED = ("tl.Simplify", "tl.LegalizeNegativeIndex", "tl.IfStmtBinding", "tl.MergeIfStmt", "s_tir.HoistIfThenElse")
# These take half of the remaining time and change nothing, as the programs have no tile operators and no fragments.
_IDLE = (
    "tl.LayoutInference", "tl.LowerTileOp", "tl.ReducerPlanAndMaterialize", "tl.LegalizeVectorizedLoop",
    "tl.ConfigIndexBitwidth", "tirx.RemoveNoOp",
)  # fmt: skip
_KINDS = {"CUtensorMap": "map", "int": "int", "float": "float"}


class Source(NamedTuple):
    """A kernel's text and how to launch it."""

    text: str
    parameters: dict[str, str]  # "map", "pointer", "int" or "float" for each name, in order
    threads: int
    shared_bytes: int


@tvm.ir.instrument.pass_instrument
class _Skipping:
    def should_run(self, module: Any, info: Any) -> bool:
        return info.name not in _SKIPPED + _IDLE


def _program(name: str, element: str) -> Any:
    if name in ("cumsum", "group_sum"):
        return getattr(sums, name)(element == "f32")
    if name == "chain":
        return chain.chain()
    if name.startswith("summary"):
        return summary.summary(name)
    return backward.backward() if name == "backward" else scan.scan(name)


def lower(name: str, element: str) -> Source:
    """The kernel `gdn_<name>`, for tensors of a type that is named as in PTX."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    program = _program(name, element)
    for own_name, parameter in zip(inspect.signature(program.orig_func).parameters, program.params, strict=True):
        if parameter not in program.buffer_map:  # TileLang renames a variable after each name that it is bound to
            IRBuilder.name(own_name, parameter)
    with target, tvm.transform.PassContext(config=_PASSES, instruments=[_Skipping()]):
        lowered = tilelang.lower(program, target=target)
    (function,) = lowered.device_mod.functions.values()
    text = lowered.kernel_source
    entry = re.search(r'extern "C" __global__ void __launch_bounds__\((\d+), 1\) (\w+)\((.*)\) {', text)
    if entry is None:
        raise RuntimeError(f"TileLang {tilelang.__version__} writes kernels in a form that qwen_gdn does not know.")
    declarations = [declaration.split() for declaration in entry[3].split(",")]
    parameters = {words[-1]: "pointer" if "*" in "".join(words) else _KINDS[words[-2]] for words in declarations}
    text = text[entry.start() :].replace(entry[2], f"gdn_{name}", 1)
    return Source(text, parameters, int(entry[1]), int(function.attrs.get("dyn_shared_memory_buf", 0)))
