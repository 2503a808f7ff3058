"""Streams completions from a server on this machine, in a process of its own, and prints the seconds that they took.

Standard input holds JSON: the `port`, the number of `clients` and the requests' `bodies`.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection


def stream(port: int, body: dict[str, object]) -> None:
    """Raises unless the answer has all of its tokens."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    lines = [line for line in connection.getresponse() if line.strip()]
    connection.close()
    if (
        len(lines) < 3
        or json.loads(lines[-2].removeprefix(b"data:"))["usage"]["completion_tokens"] != body["max_tokens"]
    ):
        raise SystemExit(f"An answer is incomplete. It ends with {lines[-2:]}.")


def main() -> None:
    job, start = json.load(sys.stdin), time.perf_counter()
    with ThreadPoolExecutor(job["clients"]) as pool:
        list(pool.map(lambda body: stream(job["port"], body), job["bodies"]))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
