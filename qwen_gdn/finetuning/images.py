"""The images of chats: how many tokens each takes, and the model's arguments for them."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.image_utils import load_image
from transformers.utils import is_vision_available

from qwen_gdn.data.messages import Image
from qwen_gdn.finetuning.samples import Sample

if TYPE_CHECKING:
    import PIL.Image


class ImageProcessor:
    """The checkpoint's image processor. `AutoProcessor` would need torchvision, for videos."""

    def __init__(self, model: str, config: PreTrainedConfig, place: str) -> None:
        if not hasattr(config, "vision_config"):
            raise ValueError(f"{place} has images, but {model} has no vision tower. Use a multimodal checkpoint.")
        if not is_vision_available():
            raise ImportError(f"{place} has images, which need Pillow. Run: pip install pillow")
        # The top of Transformers 5.17 offers this class only with torchvision.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        try:
            self._processor = AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{place} has images, but the image processor of {model} does not load ({error}). Copy "
                f"preprocessor_config.json from the model that it came from."
            ) from None
        self.token: int = config.image_token_id

    def count_tokens(self, image: Image, place: str) -> int:
        """It decodes the whole image, so that a damaged one shows before training."""
        import PIL.Image

        try:
            width, height = _decode(image).size
            return self._processor.get_number_of_image_patches(height, width, {}) // self._processor.merge_size**2
        except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            name = f"the image {image}" if isinstance(image, Path) else "an image"
            raise ValueError(f"{place}: {name} cannot be used ({error}). Replace it, or remove that record.") from None

    def model_inputs(self, images: Sequence[Image], ids: Tensor) -> dict[str, Tensor]:
        processed = self._processor(images=[_decode(image) for image in images], return_tensors="pt")
        return {
            "pixel_values": processed["pixel_values"],
            "image_grid_thw": processed["image_grid_thw"],
            "mm_token_type_ids": (ids == self.token).int(),
        }

    def blank_sample(self) -> Sample:
        """A small image without a trained token, which runs the vision tower and adds nothing to the loss."""
        import PIL.Image

        PIL.Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "PNG")
        count = self.count_tokens(file.getvalue(), "a blank image")
        return Sample(np.full(count, self.token, np.int32), np.zeros(count, bool), (file.getvalue(),))


def _decode(image: Image) -> "PIL.Image.Image":
    import PIL.Image

    with PIL.Image.open(image if isinstance(image, Path) else io.BytesIO(image)) as opened:
        return load_image(opened)  # upright, and in RGB
