"""The configured Prefect server, or else one of our own: on loopback, and behind a password."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings, temporary_settings

from impute_dask.errors import ImputeError, InputError
from impute_dask.io.location import without_credentials
from impute_dask.orchestration import NO_TELEMETRY, hosting

_DEFAULT_PORT = 4200
_START_SECONDS = 300
_STOP_SECONDS = 20
_SETTINGS = NO_TELEMETRY | {
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # Tasks show in the UI as they start, not five seconds later.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
}
_WITHOUT_UI = {"PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}


@dataclass(frozen=True)
class Server:
    ui: str | None
    password_file: Path | None = None


@contextmanager
def connected(with_ui: bool = False, port: int | None = None) -> Iterator[Server]:
    """Flows that are called inside report to the server."""
    settings = get_current_settings()
    if settings.api.url:
        if port is not None:
            raise InputError("--port is for a server of our own, and PREFECT_API_URL names one.")
        _refuse_unusable(settings.api.url)
        yield Server(without_credentials(settings.ui_url or settings.api.url))
        return

    file = None
    if configured := settings.server.api.auth_string:
        password = configured.get_secret_value()
    elif with_ui:
        file = settings.home / "impute-dask-password"
        password = _saved_password(file)
    else:
        password = _new_password()
    ports = [port] if port is not None else [_DEFAULT_PORT, 0] if with_ui else [0]
    environment = {
        # Prefect would unpack its UI inside its own package, which may be read-only.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(settings.home / "ui"),
        **settings.to_environment_variables(exclude_unset=True),
        **_SETTINGS,
        **({} if with_ui else _WITHOUT_UI),
        "PREFECT_SERVER_API_AUTH_STRING": password,
    }
    # A proxy must not be handed the password, nor be asked for this machine's loopback.
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [unproxied, "127.0.0.1"]))
    with (
        _server_process(with_ui, ports, environment) as address,
        temporary_settings(
            {"api.url": f"{address}/api", "api.auth_string": password, "ui_url": address}
        ),
    ):
        try:
            yield Server(address if with_ui else None, file)
        finally:
            EventsWorker.drain_all(timeout=_STOP_SECONDS)
            APILogWorker.drain_all(timeout=_STOP_SECONDS)


@contextmanager
def _server_process(with_ui: bool, ports: list[int], environment: dict[str, str]) -> Iterator[str]:
    # In a session of its own, so that after Ctrl-C it still records how the runs ended.
    with subprocess.Popen(
        [sys.executable, "-P", hosting.__file__, "ui" if with_ui else "bare", *map(str, ports)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | environment,
        start_new_session=True,
        text=True,
    ) as process:
        assert process.stdout
        try:
            if not (port := process.stdout.readline().strip()):
                raise InputError(f"Cannot listen on port {ports[0]}. Choose another --port.")
            address = f"http://127.0.0.1:{port}"
            try:
                httpx.get(f"{address}/api/health", timeout=_START_SECONDS).raise_for_status()
            except httpx.HTTPError as error:
                raise ImputeError(
                    "The Prefect server did not start; its own message is above. If its database "
                    "is of another Prefect version, set PREFECT_HOME to a new folder."
                ) from error
            yield address
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_STOP_SECONDS)
            process.kill()


def _new_password() -> str:
    return f"admin:{secrets.token_urlsafe(24)}"


def _saved_password(file: Path) -> str:
    """The same at every start, so that a browser stays signed in."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch(mode=0o600)
    if not file.read_text().strip():
        file.write_text(f"{_new_password()}\n")
    return file.read_text().strip()


def _refuse_unusable(url: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except httpx.HTTPStatusError as error:
        raise InputError(
            f"The Prefect server at {without_credentials(url)} answered "
            f"{error.response.status_code} {error.response.reason_phrase}. Check that "
            "PREFECT_API_URL ends in /api, and PREFECT_API_AUTH_STRING or PREFECT_API_KEY."
        ) from None
    except httpx.HTTPError as error:
        raise ImputeError(
            f"Cannot reach the Prefect server at {without_credentials(url)}: {error}. Start it, "
            "or unset PREFECT_API_URL to let impute-dask start its own."
        ) from None
