"""The programs and files of commit dadcc54 keep working. tests/data/dadcc54/README.md describes the fixtures."""

import inspect
import json
import pickle
import pkgutil
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import qwen_gdn
from qwen_gdn.cli import main
from qwen_gdn.cli.arguments import make_parser
from tests.data.dadcc54 import probes
from tests.finetuning.conftest import exact_and_private, fresh_accelerate  # noqa: F401
from tests.modeling import tiny

ROOT = Path(__file__).resolve().parents[1]
OLD = ROOT / "tests" / "data" / "dadcc54"
STUB = "modeling_qwen_gdn.py"


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder


def assert_old_outputs(folder, prefix, outputs):
    recorded = load_file(folder / "outputs.safetensors")
    for name, got in outputs.items():
        if got.is_floating_point():
            tiny.assert_close(got, recorded[f"{prefix}/{name}"], name)
        else:
            assert torch.equal(got, recorded[f"{prefix}/{name}"]), name


def has_our_layers(model):
    layers = [module for name, module in model.named_modules() if name.endswith("linear_attn")]
    return layers and all(type(layer).__module__.startswith("qwen_gdn.") for layer in layers)


@pytest.fixture
def folders(tmp_path):
    """The adapter and the runs name their base model by its absolute path, which is filled in here."""
    folder = unpack(OLD / "folders.tar.xz", tmp_path.resolve() / "folders")
    for file in [*folder.glob("*/*/training.json"), folder / "adapter" / "adapter_config.json"]:
        file.write_text(file.read_text().replace('"FIXTURES/converted"', json.dumps(str(folder / "converted"))))
    return folder


@pytest.mark.parametrize("name", ["converted", "saved", "standalone"])
def test_a_folder_loads_on_our_classes_and_saves_whole(name, folders, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folders / name, trust_remote_code=True)
    assert isinstance(model, qwen_gdn.QwenGDNForCausalLM)
    assert_old_outputs(folders, "checkpoint", probes.model_outputs(model) | probes.training_outputs(model))
    model.save_pretrained(tmp_path / "again")
    tiny.assert_same_tensors(tiny.stored_tensors(tmp_path / "again"), tiny.stored_tensors(folders / name))

    multimodal = AutoModelForImageTextToText.from_pretrained(folders / name, trust_remote_code=True)
    assert isinstance(multimodal, qwen_gdn.QwenGDNForConditionalGeneration)
    assert_old_outputs(folders, "checkpoint", probes.model_outputs(multimodal))
    assert isinstance(AutoModel.from_pretrained(folders / name, trust_remote_code=True), qwen_gdn.QwenGDNModel)


def test_a_standalone_folder_stays_standalone_when_saved_into(folders):
    stub = folders / "standalone" / STUB
    old = stub.read_text()
    qwen_gdn.QwenGDNForCausalLM.from_pretrained(stub.parent).save_pretrained(stub.parent)
    assert stub.read_text().splitlines()[0] == old.splitlines()[0] == "# qwen_gdn standalone"
    assert "def chunk_gated_delta_rule(" in stub.read_text()


def test_an_adapter_gives_the_same_logits(folders):
    peft = pytest.importorskip("peft")
    base = qwen_gdn.QwenGDNForCausalLM.from_pretrained(folders / "converted")
    plain = probes.model_outputs(base)["output"]
    adapted = probes.model_outputs(peft.PeftModel.from_pretrained(base, folders / "adapter", torch_device="cpu"))
    assert_old_outputs(folders, "adapter", adapted)
    assert tiny.error(adapted["output"], plain) > 10 * tiny.TOLERANCE


@pytest.mark.skipif(torch.cuda.is_available(), reason="the runs were in fp32, and a GPU would continue in 16 bits")
@pytest.mark.parametrize("name", probes.RUNS)
def test_an_unfinished_run_resumes_and_ends_like_an_unbroken_one(name, folders, capsys):
    (data, flags), out = probes.RUNS[name], folders / f"{name}-run"
    assert main(["finetune", str(folders / "converted"), str(folders / data), str(out), *flags, "--resume"]) == 0
    assert "Resuming after step 2" in capsys.readouterr().err
    losses = torch.tensor(json.loads((out / "training.json").read_text())["loss"])
    logits = probes.model_outputs(qwen_gdn.QwenGDNForCausalLM.from_pretrained(out))["output"]
    assert_old_outputs(folders, f"{name}-run", {"losses": losses, "logits": logits})


class Pickles:
    """The pickles that one version of Transformers wrote."""

    def __init__(self, archive, folder):
        self.version = archive.name.removeprefix("pickles-transformers-").removesuffix(".tar.xz")
        self.folder = unpack(archive, folder)

    def load(self, name):
        return pickle.loads((self.folder / f"{name}.pickle").read_bytes())

    def check(self, name, outputs):
        assert_old_outputs(self.folder, name, outputs)

    def skip_unless_stock_works(self, name, with_cache=False):
        """Another Transformers may be unable to run its own older pickles, and then ours cannot work either."""
        if self.version == transformers.__version__:
            return
        try:
            model, cache = self.load(f"stock_{name}")
            if with_cache:
                probes.next_logits(model, cache, probes.PROMPT)
            self.check(name, probes.model_outputs(model) | probes.training_outputs(model))
        except Exception as error:
            pytest.skip(f"this Transformers cannot run a stock model that {self.version} pickled: {error!r}")


@pytest.fixture(scope="module", params=sorted(OLD.glob("pickles-*.tar.xz")), ids=lambda path: path.name[8:-7])
def pickles(request, tmp_path_factory):
    return Pickles(request.param, tmp_path_factory.mktemp("pickles"))


@pytest.mark.parametrize("name", ["causal_lm", "moe", "olmo_hybrid", "qwen4_exp"])
def test_a_pickled_model_runs_generates_and_trains(name, pickles):
    pickles.skip_unless_stock_works(name)
    model = pickles.load(name)
    assert has_our_layers(model)
    pickles.check(name, probes.model_outputs(model) | probes.training_outputs(model))


@pytest.mark.parametrize("name", ["causal_lm", "multimodal", "base"])
def test_a_pickled_model_still_saves_every_tensor_of_its_source(name, pickles, folders, tmp_path):
    pickles.skip_unless_stock_works("causal_lm")
    model, want = pickles.load(name), tiny.stored_tensors(folders / "converted")
    shutil.rmtree(folders)
    pickles.check(name, probes.model_outputs(model))
    model.save_pretrained(tmp_path / "saved")
    tiny.assert_same_tensors(tiny.stored_tensors(tmp_path / "saved"), want)


@pytest.mark.parametrize("name", ["causal_lm", "qwen4_exp"])
def test_a_pickled_cache_continues(name, pickles):
    pickles.skip_unless_stock_works(name, with_cache=True)
    pickles.check(f"{name}_cache", probes.next_logits(pickles.load(name), pickles.load(f"{name}_cache"), probes.PROMPT))


@pytest.mark.parametrize("rejected", probes.REJECTED)
def test_a_pickled_cache_rolls_back_the_tokens_that_it_recorded(rejected, pickles):
    pickles.skip_unless_stock_works("causal_lm", with_cache=True)
    cache = pickles.load("recorded_cache")
    cache.crop(-rejected)
    outputs = probes.next_logits(pickles.load("causal_lm"), cache, probes.PROMPT + probes.DRAFT - rejected)
    pickles.check(f"recorded_cache_{rejected}", outputs)


def broken_calls(old, new):
    """The ways in which a call that fits the signature `old` would fail, or mean something else, with `new`."""
    kinds, faults = {parameter.kind for parameter in new.parameters.values()}, []
    places = [name for name, parameter in new.parameters.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    for place, (name, before) in enumerate(old.parameters.items()):
        after = new.parameters.get(name)
        if before.kind in (before.VAR_POSITIONAL, before.VAR_KEYWORD):
            kept = before.kind in kinds
        else:
            kept = after is not None and after.kind != after.POSITIONAL_ONLY
            kept = kept and before.default in (before.empty, after.default)
            kept = kept and (before.kind == before.KEYWORD_ONLY or places[place : place + 1] == [name])
        faults += [] if kept else [f"{before} has changed"]
    for name, after in new.parameters.items():
        variadic = after.kind in (after.VAR_POSITIONAL, after.VAR_KEYWORD)
        if name not in old.parameters and after.default is after.empty and not variadic:
            faults.append(f"{name} is now required")
    return faults


def parse_signature(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch}))


def test_every_public_name_takes_its_old_arguments():
    faults = {}
    for line in (OLD / "signatures.txt").read_text().splitlines():
        path, _, parameters = line.removesuffix(")").partition("(")
        if broken := broken_calls(parse_signature(parameters), inspect.signature(pkgutil.resolve_name(path))):
            faults[path] = broken
    assert not faults


@pytest.mark.parametrize(
    "new", ["a, *, c=2", "b, a=1, *, c=2", "a, b=0, *, c=2", "a, *, b=1, c=2", "a, b=1, *, c=2, d", "a, b, *, c=2"]
)
def test_a_changed_signature_is_noticed(new):
    old = parse_signature("a, b=1, *, c=2")
    assert broken_calls(old, parse_signature(new))
    assert not broken_calls(old, parse_signature("a, b=1, c=2, *, d=3"))


def test_every_command_line_still_parses():
    for line in (OLD / "commands.txt").read_text().splitlines():
        assert make_parser().parse_args(line.split()).command == line.split()[0]


def test_every_script_keeps_its_name_and_flags():
    for name, *flags in map(str.split, (OLD / "scripts.txt").read_text().splitlines()):
        source = (ROOT / "scripts" / name).read_text(encoding="utf-8")
        assert not [flag for flag in flags if f'"{flag}"' not in source], name
