"""Makes Transformers' Trainer give one training batch to all processes of a context-parallel group.

Its scaling of the loss needs no change: it counts each token once for every process that has it, and sums as often.
"""

from typing import TYPE_CHECKING

from torch.utils.data import DataLoader, IterableDataset

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments


def check_trainer(trainer: "Trainer") -> None:
    """Refuse the settings under which something else decides which process gets which batch."""
    if trainer.accelerator.parallelism_config is not None:
        raise ValueError("enable_context_parallel takes the place of parallelism_config. Leave that unset.")
    if getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance":
        raise ValueError("batch_rebalance gives each process its own batch. Choose another train_sampling_strategy.")
    dispatches = trainer.accelerator.dispatch_batches
    if dispatches or (dispatches is None and isinstance(trainer.train_dataset, IterableDataset)):
        raise ValueError(
            "Accelerate would dispatch a different batch to each process of a context-parallel group. Pass "
            'accelerator_config={"dispatch_batches": False} in the training arguments.'
        )


def share_batches(trainer: "Trainer", size: int) -> None:
    """Divide the training data among groups of `size` processes. Evaluation data stays divided among processes."""
    stock = type(trainer)

    def get_train_dataloader() -> DataLoader:
        # Accelerate reads these two as it prepares a loader, and has no argument for them.
        state = trainer.accelerator.state
        processes, rank = state.num_processes, state.process_index
        state.num_processes, state.process_index = processes // size, rank // size
        try:
            return stock.get_train_dataloader(trainer)
        finally:
            state.num_processes, state.process_index = processes, rank

    def get_total_train_batch_size(args: "TrainingArguments") -> int:
        return stock.get_total_train_batch_size(trainer, args) // size

    vars(trainer).update(
        get_train_dataloader=get_train_dataloader, get_total_train_batch_size=get_total_train_batch_size
    )
