"""The server's settings. Importing this loads no library."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServerConfig:
    """Each field is a flag of `qwen-gdn serve`. A limit of None is the engine's to choose."""

    served_model_name: str = "qwen-gdn"
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_running: int | None = None
    max_queue: int = 1024
    memory_share: float | None = None
    context_length: int | None = None
    prefill_tokens: int | None = None
    prefix_cache: bool = True
    max_body_mib: int = 16
