"""The module paths of version 0.1.0, which pickled models and caches name and older programs import.

Each old path gets a stand-in in `sys.modules` that looks a name up in the module that holds it now.
"""

import importlib
import sys
from types import ModuleType

# For each old module under `qwen_gdn`, the modules that hold its contents now.
_MOVED = {
    "modeling.adapters": ["modeling.lora"],
    "modeling.attention": ["layers.attention"],
    "modeling.cache": ["cache.state"],
    "modeling.carried": ["checkpoint.extra"],
    "modeling.configs": ["checkpoint.config"],
    "modeling.decoder": ["layers.decoder"],
    "modeling.experts": ["layers.moe"],
    "modeling.fetching": ["batch.transfer"],
    "modeling.folder": ["checkpoint.files"],
    "modeling.fronts": ["modeling.auto"],
    "modeling.generating": ["modeling.generate"],
    "modeling.head": ["modeling.loss"],
    "modeling.hooks": ["compat.hooks"],
    "modeling.inputs": ["batch.inputs"],
    "modeling.layers": ["layers.gdn", "layers.norm"],
    "modeling.layout": ["batch.metadata"],
    "modeling.loading": ["checkpoint.load"],
    "modeling.logits": ["modeling.lazy_logits"],
    "modeling.others": ["modeling.hybrids"],
    "modeling.others.backbone": ["modeling.hybrids.backbone"],
    "modeling.others.cache": ["modeling.hybrids.cache"],
    "modeling.others.families": ["modeling.hybrids.families"],
    "modeling.others.layers": ["modeling.hybrids.layers"],
    "modeling.pieces": ["cache.recompute"],
    "modeling.projections": ["layers.linear"],
    "modeling.quantised": ["quantization.formats"],
    "modeling.saving": ["checkpoint.save"],
    "modeling.sharding": ["distributed.fsdp"],
    "modeling.standalone": ["checkpoint.standalone"],
    "modeling.swap": ["modeling.registry"],
    "modeling.unpacking": ["checkpoint.bootstrap"],
}
_RENAMED = {
    "Carried": "ExtraTensors",
    "Front": "AutoClass",
    "Generating": "Generation",
    "Layout": "BatchMetadata",
    "OtherBackbone": "HybridBackbone",
    "OtherGatedDeltaNet": "HybridGatedDeltaNet",
    "Repeatable": "RecomputeCache",
    "Spans": "SequenceInfo",
    "check_quantisation": "check_quantization",
    "find_spans": "find_sequences",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        current = _RENAMED.get(name, name)
        if not name.startswith("__"):  # tools that scan `sys.modules` ask for `__file__` and the like
            for home in _MOVED[self.__name__.removeprefix("qwen_gdn.")]:
                if hasattr(module := importlib.import_module(f"qwen_gdn.{home}"), current):
                    return getattr(module, current)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


for _path in (f"qwen_gdn.{old}" for old in _MOVED):
    _parent, _, _child = _path.rpartition(".")
    sys.modules[_path] = _MovedModule(_path)
    setattr(sys.modules[_parent], _child, sys.modules[_path])
