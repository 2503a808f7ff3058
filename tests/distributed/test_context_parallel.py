"""Context parallelism on two and four processes over gloo, against one process."""

import pytest

import qwen_gdn
from qwen_gdn import enable_context_parallel
from tests.distributed.launch import WITH_OUR_FSDP2_CONFIG, launch, needs_gloo
from tests.modeling import tiny

ESSENTIALS = ("boundaries", "fsdp_checkpointing_and_lora", "each_rank_computes_a_part", "refusals")
OTHERS = ("experts_and_their_balancing_loss", "other_inputs_and_outputs", "evaluation_and_generation", "head_layouts")


@needs_gloo
def test_two_processes_equal_one(tmp_path):
    launch(2, "shared_sequences", tmp_path, *ESSENTIALS)


@needs_gloo
@pytest.mark.full
def test_two_processes_equal_one_on_other_models_and_calls(tmp_path):
    launch(2, "shared_sequences", tmp_path, *OTHERS)


@needs_gloo
@pytest.mark.full
def test_four_processes_equal_one(tmp_path):
    launch(4, "shared_sequences", tmp_path, *ESSENTIALS, *OTHERS, "two_groups")


@needs_gloo
@pytest.mark.full
@pytest.mark.parametrize("processes", [2, 4])
def test_trainers_take_the_steps_of_one_process(processes, tmp_path):
    pytest.importorskip("trl")
    jobs = "trainer", "resuming", "streaming", "sft", "misuse"
    launch(processes, "trainers", tmp_path, *jobs, launcher=WITH_OUR_FSDP2_CONFIG)


@pytest.mark.parametrize(
    ("processes", "size", "here"), [(1, 2, "1"), (6, 3, "1, 2"), (6, 4, "1, 2"), (8, 8, "1, 2, 4"), (12, 6, "1, 2, 4")]
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(processes, size, here, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    model = tiny.make_ours(linear_num_key_heads=8, linear_num_value_heads=8, num_attention_heads=12)
    with pytest.raises(ValueError, match=rf"work in this launch: {here}\. .* the model takes: 1, 2, 4\."):
        enable_context_parallel(model, size)
    assert "share each sequence" not in qwen_gdn.describe(model)


def test_bad_arguments():
    model = tiny.make_ours()
    for size in (0, 2.0, True, None):
        with pytest.raises(ValueError, match="must be a positive integer"):
            enable_context_parallel(model, size)
    with pytest.raises(ValueError, match=r"qwen_gdn\.patch"):
        enable_context_parallel(tiny.make_stock(), 1)
    with pytest.raises(TypeError, match="a loaded model or a Trainer"):
        enable_context_parallel("Qwen/Qwen3.5-0.8B", 1)


def test_it_needs_a_process_group_and_a_size_of_one_turns_it_off(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    model, ids = tiny.make_ours(linear_num_key_heads=2), tiny.tokens(1, 9)
    want = model(ids).logits
    enable_context_parallel(model, 2)
    with pytest.raises(ValueError, match="needs a process group"):
        model(ids)
    enable_context_parallel(model, 1)
    tiny.assert_close(model(ids).logits, want)
