"""The routes.

Transformers' own app is not used. It has routes that load and unload models, its handlers drop parameters and open the
URLs that a request names, and its newer versions run the model in another process.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qwen_gdn.serving.bodies import Body, ChatBody, CompletionBody, read_body
from qwen_gdn.serving.config import ServerConfig
from qwen_gdn.serving.errors import ApiError
from qwen_gdn.serving.responses import Writer
from qwen_gdn.serving.service import Service


async def _cleanup() -> AsyncIterator[contextlib.ExitStack]:
    """FastAPI closes it once the response has been sent, or the connection lost."""
    with contextlib.ExitStack() as stack:
        yield stack


_Cleanup = Annotated[contextlib.ExitStack, Depends(_cleanup)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: ServerConfig) -> FastAPI:
    """An ASGI app whose engine is warmed up, and runs for the app's lifespan. `app.state.service` holds the engine."""
    service, created = Service(model, tokenizer, config), int(time.time())
    card = {"id": config.served_model_name, "object": "model", "created": created, "owned_by": "qwen-gdn"}
    card["max_model_len"] = service.limit

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with service.running():
            yield

    async def authorize(bearer: _Bearer) -> None:
        given = bearer.credentials if bearer else ""
        if config.api_key is not None and not secrets.compare_digest(given.encode(), config.api_key.encode()):
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise ApiError(message, 401, code="invalid_api_key")

    app, api = FastAPI(lifespan=lifespan, openapi_url=None), APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    app.state.service = service

    @api.post("/chat/completions")
    async def chat(request: Request, cleanup: _Cleanup) -> Response:
        body = read_body(ChatBody, await _read(request, config.max_body_mib))
        return await _respond(request, body, await service.chat(body, cleanup))

    @api.post("/completions")
    async def completion(request: Request, cleanup: _Cleanup) -> Response:
        body = read_body(CompletionBody, await _read(request, config.max_body_mib))
        return await _respond(request, body, await service.completion(body, cleanup))

    @api.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        service.check_health()
        return JSONResponse({"status": "ok"})

    app.include_router(api)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _read(request: Request, max_mib: int) -> bytearray:
    """Starlette has a limit of its own, but that answers in plain text."""
    data, announced = bytearray(), int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        data += chunk
        if max(announced, len(data)) > max_mib * 2**20:
            raise ApiError(f"The request body is over {max_mib} MiB. Send less, or raise --max-body-mib.", 413)
    return data


async def _respond(request: Request, body: Body, writer: Writer) -> Response:
    if body.stream:
        events = writer.events(bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    # After the body, the only message that can come is that the client has left.
    answer, left = asyncio.ensure_future(writer.whole()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return Response(answer.result(), media_type="application/json")
    finally:
        answer.cancel()
        left.cancel()


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        message = f"{error.detail}. This server has POST /v1/chat/completions, POST /v1/completions and GET /v1/models."
        error = ApiError(message, error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The client closed the connection.")
    elif not isinstance(error, ApiError):  # Starlette raises it again, and uvicorn logs it
        error = ApiError(f"The server failed with {type(error).__name__}. Its log has the details.", 500)
    return JSONResponse(error.body(), error.status, headers)
