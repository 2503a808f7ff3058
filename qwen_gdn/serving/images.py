"""Answers chats with images, which the engine cannot prefill, one at a time in a thread beside it.

The model's own forward gives the logits. The engine's requests and sampler do the rest, so that every parameter means
what it means for text.
"""

import functools
import io
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import PreTrainedModel

from qwen_gdn.compat.transformers import CACHE_KEYWORD
from qwen_gdn.engine.manager import Manager
from qwen_gdn.engine.options import RequestFactory
from qwen_gdn.engine.request import Request, RequestOutput
from qwen_gdn.engine.sampler import SlotSampler
from qwen_gdn.finetuning.images import ImageProcessor
from qwen_gdn.serving.errors import ApiError
from qwen_gdn.serving.prompts import ChatPrompt, Prompts

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # OpenAI's. Pillow would hand some others to another program
_MAX_QUEUE = 32  # each request that waits holds its images

Deliver = Callable[[int, RequestOutput], object]


class ImageRequests:
    def __init__(self, model: PreTrainedModel, manager: Manager, prompts: Prompts) -> None:
        self._model, self._prompts, self._config = model, prompts, model.config.get_text_config()
        options = manager.continuous_batching_config
        self._factory = RequestFactory(self._config, manager.generation_config, options)
        self._room = threading.Semaphore(1 + min(options.max_queue_size, _MAX_QUEUE))
        self._thread = ThreadPoolExecutor(1, "qwen_gdn images")

    @functools.cached_property
    def _processor(self) -> ImageProcessor:
        if not hasattr(self._model.config, "vision_config"):
            raise ApiError("This model is served without a vision tower. Leave the images out.", param="messages")
        return ImageProcessor(str(self._model.name_or_path), self._model.config, "The request")

    def expand(self, prompt: ChatPrompt) -> list[int]:
        """The prompt's ids, with the token of each image repeated as often as the image needs."""
        token, ids, images = self._processor.token, list[int](), iter(prompt.images)
        if prompt.ids.count(token) != len(prompt.images):
            raise ApiError(
                f"The chat has {len(prompt.images)} images, but its prompt has {prompt.ids.count(token)} image tokens. "
                f"Remove that token from the text, and put images only in messages that the template shows them in.",
                param="messages",
            )
        for given in prompt.ids:
            if given == token:
                ids += [token] * self._count_tokens(next(images))
                self._prompts.check_length(len(ids), None)  # before any further image is decoded
            else:
                ids.append(given)
        return ids

    def _count_tokens(self, image: bytes) -> int:
        try:
            return self._processor.count_tokens(_checked(image), "The request")
        except ValueError as error:  # its remedy is for a data file
            cause = error.__context__ or error
            raise ApiError(f"An image cannot be used ({cause}). Send another.", param="messages") from None

    def add(
        self, ids: list[int], images: list[bytes], options: Mapping[str, object], streaming: bool, deliver: Deliver
    ) -> Callable[[], None]:
        """Queues a request, and returns what cancels it. The thread calls `deliver` with each choice's results."""
        *others, first = self._factory.make("images", ids, options, streaming, False)
        if not self._room.acquire(blocking=False):
            raise queue.Full("The queue of requests with images is full. Try again later.")
        cancelled = threading.Event()
        job = self._thread.submit(self._run, [first, *others], images, deliver, cancelled)
        job.add_done_callback(lambda _: self._room.release())

        def cancel() -> None:
            cancelled.set()
            job.cancel()

        return cancel

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self, requests: list[Request], images: list[bytes], deliver: Deliver, cancelled: threading.Event) -> None:
        for index, request in enumerate(requests):
            try:
                if not cancelled.is_set():
                    self._answer(request, images, functools.partial(deliver, index), cancelled)
            except Exception as error:  # such as a lack of memory, which is this request's alone
                request.finish_reason, request.error = "error", f"{type(error).__name__}: {error}"
                deliver(index, request.output())

    @torch.no_grad()
    def _answer(
        self, request: Request, images: list[bytes], deliver: Callable[[RequestOutput], object], stop: threading.Event
    ) -> None:
        device = torch.device("cpu") if self._model.device.type == "meta" else self._model.device
        ids = torch.tensor([request.prompt], device=device)
        inputs = {name: tensor.to(device) for name, tensor in self._processor.model_inputs(images, ids).items()}
        sampler = SlotSampler(1, self._config.vocab_size, device, fused=False)
        sampler.start(request)
        while request.finish_reason is None and not stop.is_set():
            output = self._model(ids, use_cache=True, logits_to_keep=1, **inputs)
            slot, position = torch.tensor([[request.slot], [len(request.tokens) - 1]])
            token, logprob = sampler.choose(output.logits[:, -1], slot, position, [request])[0].tolist()
            if token < 0:
                raise FloatingPointError("The logits are NaN or infinite. Check the weights; in float16, try bfloat16.")
            request.finish_reason = request.add_token(int(token), logprob)
            if request.streaming or request.finish_reason:
                deliver(request.output())
            ids, inputs = ids.new_tensor([[int(token)]]), {CACHE_KEYWORD: output[CACHE_KEYWORD]}


def _checked(image: bytes) -> bytes:
    import PIL.Image

    try:
        PIL.Image.open(io.BytesIO(image), formats=_FORMATS).close()
    except PIL.Image.DecompressionBombError as error:
        raise ApiError(f"An image is too large. {error} Scale it down.", param="messages") from None
    except (OSError, ValueError):
        raise ApiError(f"An image is none of {', '.join(_FORMATS)}. Convert it.", param="messages") from None
    return image
