"""Bounds uvicorn's shutdown, which waits for every client for ever. Its own time limit would cut long answers short."""

import asyncio
import socket
import time
from types import FrameType

import uvicorn
from fastapi import FastAPI

GRACE_SECONDS = 10.0


class DrainingServer(uvicorn.Server):
    """It finishes every answer, and gives a client `GRACE_SECONDS` to take its own or to send the rest of a body."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="on"))
        self._service, self._hurries = app.state.service, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C drops the connections. Uvicorn would abandon their tasks, with a traceback for each."""
        super().handle_exit(sig, frame)
        if self.force_exit and not self._hurries:
            self.force_exit, self._hurries = False, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().shutdown(sockets)
        finally:
            dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        progress: dict[asyncio.Transport, tuple[int, float]] = {}  # the unsent bytes, and the time of the last progress
        while True:
            now, is_generating = time.monotonic(), self._service.is_generating
            for transport in [connection.transport for connection in self.server_state.connections]:
                unsent = transport.get_write_buffer_size()
                unsent_before, since = progress.setdefault(transport, (unsent, now))
                if self._hurries or now - since > GRACE_SECONDS:
                    transport.abort()
                elif is_generating and (not unsent or unsent != unsent_before):
                    progress[transport] = unsent, now
            await asyncio.sleep(0.1)
