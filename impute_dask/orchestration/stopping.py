"""Runs Prefect's runner until Ctrl-C or SIGTERM, and then stops it in order."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from prefect.runner import Runner
from prefect.settings import temporary_settings

_POLL_SECONDS = 0.05


def run_until_signalled(runner: Runner, ready: Callable[[], None]) -> None:
    """`ready` is called once a signal would stop the runner in order."""
    with _children_deaf_to_interrupts():
        asyncio.run(_run(runner, ready))


def few_retries() -> AbstractContextManager[object]:
    """Whoever stops `serve` should wait seconds for a server that is down, not minutes."""
    return temporary_settings({"client.max_retries": 2})


async def _run(runner: Runner, ready: Callable[[], None]) -> None:
    running, signalled = asyncio.create_task(runner.start()), asyncio.Event()
    running.add_done_callback(lambda _: signalled.set())
    # The runner sets a handler as it starts, which exits at once on a second signal.
    await asyncio.sleep(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    ready()
    await signalled.wait()
    while not (runner.started or running.done()):
        await asyncio.sleep(_POLL_SECONDS)
    if not running.done():
        with few_retries():
            await runner.astop()
    await running


@contextmanager
def _children_deaf_to_interrupts() -> Iterator[None]:
    """A terminal sends Ctrl-C to the processes of the flow runs too, which die with a traceback.

    They inherit this thread's signal mask, so it is blocked here and left to another thread.
    """
    ended = threading.Event()
    threading.Thread(target=ended.wait, name="signals", daemon=True).start()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        ended.set()
