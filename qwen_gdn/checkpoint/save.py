"""`save_pretrained` that writes a whole upstream checkpoint, with the stub, and leaves nothing half written."""

import os
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.extra import HEAD
from qwen_gdn.checkpoint.quantizer import Quantizer
from qwen_gdn.checkpoint.staging import staged
from qwen_gdn.checkpoint.standalone import is_standalone, runs_from_copy
from qwen_gdn.compat.mixin import Mixin

_HUB_OPTIONS = ("commit_message", "private", "create_pr")


class Saving(Mixin):
    """Wraps upstream's save, which knows nothing of the extra tensors."""

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save as upstream does, plus every tensor of the source that the model does not use.

        The folder is standalone if it already was, or if the package is not installed and a plain one would not load.
        An error leaves the folder as it was. A killed process leaves that, the new model, or a folder that refuses to
        load.
        """
        destination = Path(save_directory)
        if destination.exists() and not destination.is_dir():
            raise NotADirectoryError(f"{destination} is a file. Give save_pretrained a folder.")
        if kwargs.get("distributed_checkpoint"):
            raise ValueError("distributed_checkpoint=True would leave out mtp.* and the stub. Save without it.")
        if self.should_save_on_this_rank(is_main_process):
            self._write_checkpoint(destination, state_dict, kwargs)
        else:  # this rank only helps to gather the weights
            super().save_pretrained(save_directory, is_main_process, state_dict, **kwargs)
        # Upstream's barrier came before the files were in place, and the other ranks may go on to read them.
        self.barrier_after_gathered_checkpoint_save(getattr(self.config, "distributed_config", None))
        if push_to_hub and self.should_save_on_this_rank(is_main_process):
            options = {name: kwargs[name] for name in (*_HUB_OPTIONS, "token", "max_shard_size") if name in kwargs}
            self.push_to_hub(kwargs.get("repo_id", destination.name), **options)

    def _write_checkpoint(self, destination: Path, state_dict: dict[str, Tensor] | None, options: dict) -> None:
        if getattr(self, "_hf_peft_config_loaded", False):  # only the adapter is written
            with staged(destination) as scratch:
                super().save_pretrained(scratch, True, state_dict, **options)
            return

        variant = f".{options['variant']}" if options.get("variant") else ""
        # Taken first: upstream's save uses up the state dict, and leaves out a tied head.
        head = (state_dict or self.state_dict()).get(HEAD) if self._carried.stores_head else None
        extra = self._carried.tensors | ({} if head is None else {HEAD: head.detach().contiguous()})
        if isinstance(quantizer := getattr(self, "hf_quantizer", None), Quantizer):
            outdated = quantizer.outdated(self)
            extra = {name: tensor for name, tensor in extra.items() if name not in outdated}
        # An earlier save's single file or index would be loaded in place of the new weights.
        with staged(destination, obsolete=files.weight_files(variant)) as scratch:
            super().save_pretrained(scratch, True, state_dict, **options)
            shards = sorted(scratch.glob("model*.safetensors"))
            written = files.read_headers(shards)
            if unwritten := {name: tensor for name, tensor in extra.items() if name not in written}:
                _add_shard(scratch, shards, unwritten, variant)
            standalone = runs_from_copy() or is_standalone(destination / files.STUB_FILE)
            config = _whole_config(scratch, self._carried.outer_config)
            files.write_entry_points(scratch, config, standalone, code=destination)

    def gather_sharded_state_dict_for_save(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The step of upstream's save that every state dict passes through, sharded or not."""
        whole = super().gather_sharded_state_dict_for_save(*args, **kwargs)
        if isinstance(quantizer := getattr(self, "hf_quantizer", None), Quantizer):
            whole = quantizer.export(self, whole)
        whole = {name: self._carried.unrounded(name, tensor) for name, tensor in whole.items()}
        # Gathering makes a copy for each name of a tied weight, and upstream drops only one that shares its memory.
        head, embedding = whole.get(HEAD), whole.get(self.all_tied_weights_keys.get(HEAD))
        if head is not None and embedding is not None and _are_copies(head, embedding):
            del whole[HEAD]
        return whole


def _are_copies(one: Tensor, other: Tensor) -> bool:
    return one.device == other.device and not one.is_meta and one.equal(other)


def _add_shard(scratch: Path, shards: list[Path], tensors: dict[str, Tensor], variant: str) -> None:
    """Write `tensors` as a last shard. Through upstream's `state_dict=` they would be renamed."""
    count = len(shards) + 1
    paths = [scratch / f"model{variant}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    for shard, path in zip(shards, paths, strict=False):
        shard.rename(path)
    save_file(tensors, paths[-1], metadata={"format": "pt"})
    files.write_json(scratch / f"model.safetensors.index{variant}.json", files.make_index(paths))


def _whole_config(scratch: Path, outer: files.Json | None) -> files.Json:
    """The config that upstream just saved, inside the multimodal one if the source had that."""
    config = files.read_json(scratch / files.CONFIG)
    if outer is None:
        return config
    outdated = ("torch_dtype", "quantization_config", "transformers_weights")
    whole = {key: value for key, value in outer.items() if key not in outdated}
    whole |= {key: config[key] for key in ("dtype", "tie_word_embeddings") if key in config}
    whole |= {key: config.pop(key) for key in ("transformers_version", "quantization_config") if key in config}
    whole["text_config"] = {key: value for key, value in config.items() if key not in ("architectures", "auto_map")}
    return whole
