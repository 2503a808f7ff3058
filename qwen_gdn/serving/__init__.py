"""An HTTP server with OpenAI's API, over the continuous batching engine. It needs the extra `serve`."""
