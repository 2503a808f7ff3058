"""Writes the fixtures in this folder. It must run on commit dadcc54, as README.md describes."""

import argparse
import contextlib
import functools
import importlib
import inspect
import json
import pickle
import re
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import peft
import probes
import torch
import transformers
from qwen_gdn.finetuning.learner import Learner
from qwen_gdn.modeling.standalone import make_stub
from safetensors.torch import save_file

import qwen_gdn
from qwen_gdn.cli import main as run_command
from qwen_gdn.cli.arguments import make_parser
from tests.finetuning.helpers import make_tokenizer, pairs, write_jsonl
from tests.modeling import test_other_models as hybrids
from tests.modeling import tiny

HERE = Path(__file__).resolve().parent
SMALLEST = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "initializer_range": 0.3,
}
METHODS = ("from_pretrained", "from_config", "save_pretrained", "generate", "detach_cache", "set_return_logits")


def named(prefix, tensors):
    return {f"{prefix}/{name}": tensor.contiguous() for name, tensor in tensors.items()}


def archive(folder, name):
    shutil.make_archive(str(HERE / name), "xztar", folder)


def write_checkpoints():
    config = tiny.make_config("multimodal", intermediate_size=8, **SMALLEST)
    config.text_config.head_dim = 16
    config.text_config.rope_parameters["mrope_section"] = [1, 1, 0]
    config.vision_config.update({"hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 8, "patch_size": 1})
    source = Path("source")
    tiny.build(config, transformers.AutoModelForImageTextToText).save_pretrained(source)
    tiny.write_tensors(source, tiny.stored_tensors(source) | {"mtp.fc.weight": torch.randn(8, 16)})
    make_tokenizer().save_pretrained(source)
    qwen_gdn.convert(source, "folders/converted")
    model = transformers.AutoModelForCausalLM.from_pretrained("folders/converted", trust_remote_code=True)
    model.save_pretrained("folders/saved")
    # Where the package is installed, a standalone stub never unpacks its copy. So the copy, about 1 MB, is left out.
    stub = make_stub({"__init__.py": "raise SystemExit('the copy ran in place of the installed package')"})
    shutil.copytree("folders/converted", "folders/standalone")
    Path("folders/standalone/modeling_qwen_gdn.py").write_text(stub)
    return named("checkpoint", probes.model_outputs(model) | probes.training_outputs(model))


def without_this_path(file):
    file.write_text(file.read_text().replace(f"{Path.cwd().resolve()}/folders/", "FIXTURES/"))


def write_runs():
    def chat(pair):
        return [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["completion"]}]

    def interrupting(learner, *args):
        steps.append(None)
        if len(steps) == 2:
            signal.raise_signal(signal.SIGINT)
        return step(learner, *args)

    folders, step, outputs = Path("folders"), Learner.step, {}
    write_jsonl(folders / "chats.jsonl", [{"messages": chat(pair)} for pair in pairs(10)])
    write_jsonl(folders / "texts.jsonl", [*pairs(10), *({"text": pair["prompt"] * 2} for pair in pairs(10))])
    for name, (data, flags) in probes.RUNS.items():
        command, steps = ["finetune", "folders/converted", f"folders/{data}"], []
        with mock.patch.object(Learner, "step", interrupting):
            assert run_command([*command, f"folders/{name}-run", *flags]) == 130
        without_this_path(folders / f"{name}-run/checkpoint-2/training.json")
        assert run_command([*command, name, *flags]) == 0
        losses = torch.tensor(json.loads(Path(name, "training.json").read_text())["loss"])
        logits = probes.model_outputs(qwen_gdn.QwenGDNForCausalLM.from_pretrained(name))["output"]
        outputs |= named(f"{name}-run", {"losses": losses, "logits": logits})

    adapter = shutil.copytree("lora/adapter", folders / "adapter", ignore=shutil.ignore_patterns("README.md"))
    without_this_path(adapter / "adapter_config.json")
    base = qwen_gdn.QwenGDNForCausalLM.from_pretrained("folders/converted")
    return outputs | named("adapter", probes.model_outputs(peft.PeftModel.from_pretrained(base, adapter)))


def write_pickles():
    """Each model has run before it is pickled, so that it holds whatever a call leaves behind."""
    folder, outputs = Path("pickles"), {}
    folder.mkdir()

    def keep(name, value):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))

    def filled(model):
        return probes.extend(model, None, 0, probes.PROMPT)[probes.CACHE]

    experts = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    embedding = {"ple_layer_ids": [1], "ngram_vocab_size_base": 10}
    stock = {
        "causal_lm": transformers.AutoModelForCausalLM.from_pretrained("folders/converted"),
        "moe": tiny.make_stock("moe_text", True, **SMALLEST, **experts),
        "olmo_hybrid": hybrids.make_stock("olmo_hybrid", intermediate_size=8, **SMALLEST),
        "qwen4_exp": hybrids.make_stock("qwen4_exp", **SMALLEST, **experts, **embedding),
    }
    for name, model in stock.items():
        keep(f"stock_{name}", (model, filled(model)))
    models = {name: qwen_gdn.patch(model) for name, model in stock.items()} | {
        "causal_lm": qwen_gdn.QwenGDNForCausalLM.from_pretrained("folders/converted"),
        "multimodal": qwen_gdn.QwenGDNForConditionalGeneration.from_pretrained("folders/converted"),
        "base": qwen_gdn.QwenGDNModel.from_pretrained("folders/converted"),
    }
    for name, model in models.items():
        trained = {} if name in ("base", "multimodal") else probes.training_outputs(model)
        outputs |= named(name, trained | probes.model_outputs(model))
        keep(name, model)
    for name in ("causal_lm", "qwen4_exp"):
        keep(f"{name}_cache", cache := filled(models[name]))
        outputs |= named(f"{name}_cache", probes.next_logits(models[name], cache, probes.PROMPT))

    # One recorded call has padding and one has none.
    model, cache = models["causal_lm"], transformers.DynamicCache(config=models["causal_lm"].config)
    cache.activate_past_recording()
    probes.extend(model, cache, 0, probes.PROMPT)
    probes.extend(model, cache, probes.PROMPT, probes.PROMPT + probes.DRAFT)
    keep("recorded_cache", cache)
    for rejected in probes.REJECTED:
        cache = pickle.loads((folder / "recorded_cache.pickle").read_bytes())
        cache.crop(-rejected)
        start = probes.PROMPT + probes.DRAFT - rejected
        outputs |= named(f"recorded_cache_{rejected}", probes.next_logits(model, cache, start))
    save_file(outputs, folder / "outputs.safetensors")
    archive(folder, f"pickles-transformers-{transformers.__version__}")


def write_signatures():
    modules = ("qwen_gdn", "qwen_gdn.modeling", "qwen_gdn.kernels", "qwen_gdn.kernels.varlen", "qwen_gdn.kernels.sm70")
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            if inspect.isclass(value):
                found |= {f"{path}.{method}": getattr(value, method) for method in METHODS if hasattr(value, method)}
            elif not module.__name__.endswith("sm70") or name.endswith(("_sm70", "_varlen")):
                found[path] = value

    def plain(function):
        parameters = inspect.signature(function).parameters.values()
        return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])

    (HERE / "signatures.txt").write_text("".join(f"{path}{plain(value)}\n" for path, value in found.items()))


def write_flags():
    """A command line for each flag of `qwen-gdn`, and the flags that each script defines."""
    lines = []
    for command, parser in make_parser()._actions[-1].choices.items():
        start = [command, *(action.metavar for action in parser._actions if not action.option_strings)]
        lines.append(start)
        for action in parser._actions[1:]:  # the first is --help
            value = [] if action.nargs == 0 else ["0.5" if action.dest == "held_out" else "2"]
            lines += [[*start, flag, *value] for flag in action.option_strings]
    (HERE / "commands.txt").write_text("".join(" ".join(line) + "\n" for line in lines))
    scripts = sorted(Path(qwen_gdn.__file__).parents[1].glob("scripts/*.py"))
    flags = functools.partial(re.findall, r'add_argument\(\s*"(--[\w-]+)"')
    (HERE / "scripts.txt").write_text("".join(" ".join([p.name, *flags(p.read_text())]) + "\n" for p in scripts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-pickles", action="store_true", help="add those of the installed Transformers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if args.only_pickles:
            shutil.unpack_archive(HERE / "folders.tar.xz", "folders")
        else:
            save_file(write_checkpoints() | write_runs(), "folders/outputs.safetensors")
            archive("folders", "folders")
            write_signatures()
            write_flags()
        write_pickles()


if __name__ == "__main__":
    main()
