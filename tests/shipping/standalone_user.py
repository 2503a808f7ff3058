"""What test_standalone.py runs where qwen_gdn is not installed: FIRST SECOND OTHER_VERSION OUT."""

import importlib
import importlib.util
import pickle
import pkgutil
import sys
import warnings
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OUR_CLASSES = {
    AutoModel: "QwenGDNModel",
    AutoModelForImageTextToText: "QwenGDNForConditionalGeneration",
    AutoModelForCausalLM: "QwenGDNForCausalLM",
}


def load(auto, name):
    """The model, and what the stub warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = auto.from_pretrained(name, trust_remote_code=True).to(DEVICE)
    assert isinstance(model, getattr(sys.modules["qwen_gdn"], OUR_CLASSES[auto]))
    return model, [str(warning.message) for warning in caught if "qwen_gdn" in str(warning.message)]


def greedy(model):
    ids = torch.arange(1, 9, device=DEVICE)[None]
    return model.generate(ids, max_new_tokens=4, do_sample=False, pad_token_id=0).tolist()


def check_backends():
    from qwen_gdn import kernels
    from qwen_gdn.kernels.sm70 import build

    for name in build.FILES:
        assert "__global__" in "".join(build.sources(name).values())
    if importlib.util.find_spec("triton"):
        for module in pkgutil.walk_packages(kernels.__path__, "qwen_gdn.kernels."):
            if not module.name.startswith("qwen_gdn.kernels.tilelang.programs."):  # only they need TileLang
                importlib.import_module(module.name)
    q, k, v = torch.randn(3, 1, 5, 1, 128, device=DEVICE)
    g, beta = -torch.rand(1, 5, 1, device=DEVICE), torch.rand(1, 5, 1, device=DEVICE)

    def output_of(backend):
        return kernels.chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, backend=backend)[0]

    want = output_of("reference")
    for backend in ("triton", "sm70"):
        if kernels.dispatch.decline(
            backend, kernels.spec.OpSignature("chunk_gated_delta_rule", q.device, q.dtype, 128, 128)
        ):
            continue
        assert (output_of(backend) - want).norm() < 1e-4 * want.norm()
        print("Ran", backend)


def main(first, second, other_version, out):
    assert not any(map(importlib.util.find_spec, ("peft", "accelerate", "pyarrow")))
    assert getattr(importlib.util.find_spec("qwen_gdn"), "origin", None) is None
    want = greedy(AutoModelForCausalLM.from_pretrained(first).to(DEVICE))
    for name in (first, second):
        for auto in OUR_CLASSES:
            model, warned = load(auto, name)
            assert greedy(model) == want and not warned, warned
    assert greedy(pickle.loads(pickle.dumps(model))) == want
    home = Path(sys.modules["qwen_gdn"].__file__).parent
    home.rename(home.with_name("cleared"))  # a save does not need the modules cache
    model.save_pretrained(out)
    home.with_name("cleared").rename(home)

    model, (warned,) = load(AutoModelForCausalLM, other_version)
    assert "another version of qwen_gdn" in warned and greedy(model) == want
    check_backends()
    print("Imported", home)


if __name__ == "__main__":
    main(*sys.argv[1:])
