"""Runs the command after `rl-checkpoint serve ... --`, with its clients pointed at the gateway."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.settings import Settings

_ANY_ADDRESS = {"http://0.0.0.0:": "http://127.0.0.1:", "http://[::]:": "http://[::1]:"}


class Harness:
    """It shares the gateway's terminal and process group, so a kill of the group ends both."""

    def __init__(self, settings: Settings, url: str, environment: Mapping[str, str]) -> None:
        for wildcard, local in _ANY_ADDRESS.items():
            url = url.replace(wildcard, local)
        self._command = settings.command
        urls = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "RL_CHECKPOINT_GATEWAY": url}
        # These clients refuse to start without a key. And OPENAI_API_BASE would win in LangChain and litellm.
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), settings.key or "unused")
        self._environment = keys | dict(environment) | urls | {"OPENAI_API_BASE": f"{url}/v1"}
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, serving: asyncio.Task[None]) -> int:
        """Returns its status as a shell would. It is ended if `serving` ends first."""
        try:
            process = self._process = await asyncio.create_subprocess_exec(
                *self._command, env=self._environment
            )
        except OSError as error:
            raise CheckpointError(f"cannot run {self._command[0]!r}: {error.strerror}") from None
        ended = asyncio.create_task(process.wait())
        await asyncio.wait([ended, serving], return_when=asyncio.FIRST_COMPLETED)
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.pass_on(number)
            await asyncio.wait([ended], timeout=config.CLOSE_TIMEOUT)
        status = await ended
        return status if status >= 0 else 128 - status

    def pass_on(self, number: signal.Signals) -> None:
        """A terminal sends Ctrl-C to the whole group, so the harness has had that one already."""
        if (
            self._process
            and self._process.returncode is None
            and not (number == signal.SIGINT and _has_terminal())
        ):
            with suppress(ProcessLookupError):
                self._process.send_signal(number)


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
