"""The process of a Prefect server that we start: `python hosting.py ui|bare PORT...`.

It listens on the first of the ports that is free, prints it, and serves until its standard input
closes. So it never outlives its parent, and the parent never sends the password to a stranger who
took the port in between.
"""

import gc
import os
import socket
import sys
import threading
from contextlib import suppress


def main(has_ui: bool, ports: list[str]) -> None:
    for port in ports:
        with suppress(OSError):
            listener = socket.create_server(("127.0.0.1", int(port)))
            break
    else:
        return
    # asyncio sets this only on sockets of its own making. Without it, an answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    bound = listener.getsockname()[1]
    print(bound, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ["PREFECT_SERVER_API_PORT"] = str(bound)
    os.environ["PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS"] = f"http://127.0.0.1:{bound}"

    gc.disable()  # a third of start-up would go into scanning objects that are never freed
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(
        create_app(ephemeral=not has_ui), log_level="error", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    gc.freeze()
    gc.enable()

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])
    gc.freeze()


if __name__ == "__main__":
    main(sys.argv[1] == "ui", sys.argv[2:])
