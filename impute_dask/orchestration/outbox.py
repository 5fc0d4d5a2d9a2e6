"""Gets a run's events and final state to Prefect, in a later run if the server is down.

`emit_event` sends in the background and drops what it cannot send. Here the server acknowledges
each batch, and a batch that it has not acknowledged waits in the output folder. Prefect knows an
event by its id, so sending one twice does no harm.
"""

import logging
from contextlib import suppress
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.events import Event
from prefect.exceptions import ObjectNotFound
from prefect.settings import temporary_settings
from prefect.states import State
from pydantic import BaseModel

from impute_dask.io.listing import CONTROL
from impute_dask.io.location import Location
from impute_dask.retry import retried

logger = logging.getLogger(__name__)


class Ending(BaseModel):
    """How a flow run ended."""

    flow_run: UUID
    state: StateType
    message: str | None
    events: list[Event]


def deliver(output: Location, ending: Ending) -> bool:
    """Send the events, and say whether the server has them. The flow itself sets the state."""
    with suppress(httpx.HTTPError), temporary_settings({"client.max_retries": 0}):
        _send(ending)
        return True
    # Saved before the patient attempt, during which this process may be stopped.
    file = _folder(output) / f"{ending.flow_run}.json"
    try:
        retried(lambda: file.write(ending.model_dump_json().encode()))
        fate = f"They are saved in {file}, and the next flow run on this output sends them."
    except OSError as error:
        fate = f"Nor could they be saved: {error}"
    try:
        _send(ending)
    except httpx.HTTPError as error:
        logger.warning(
            "Prefect did not take this run's events (%s). %s", type(error).__name__, fate
        )
        return False
    with suppress(OSError):
        file.unlink()
    return True


def deliver_saved(output: Location) -> None:
    """Send what earlier runs had to leave, and correct their states."""
    folder = _folder(output)
    for file in (folder / name for name in sorted(folder.files()) if name.endswith(".json")):
        try:
            ending = Ending.model_validate_json(file.read())
            _send(ending)
            _set_state(ending)
        except (httpx.HTTPError, ValueError) as error:
            logger.warning("Could not send %s to Prefect (%s).", file, type(error).__name__)
        else:
            file.unlink()
            logger.info("Sent the events that flow run %s could not send", ending.flow_run)


def _folder(output: Location) -> Location:
    return output / f"{CONTROL}/outbox"


def _send(ending: Ending) -> None:
    with get_client(sync_client=True) as client:
        client.request("POST", "/events", json=ending.model_dump(mode="json")["events"])


def _set_state(ending: Ending) -> None:
    """A run that lost its server shows as running for ever, or as crashed."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        if client.read_flow_run(ending.flow_run).state_type != ending.state:
            state: State = State(type=ending.state, message=ending.message)
            client.set_flow_run_state(ending.flow_run, state, force=True)
