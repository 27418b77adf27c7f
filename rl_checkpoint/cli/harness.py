"""Runs the harness of `rl-checkpoint serve ... -- COMMAND`.

A harness is the user's own program, such as an evaluation or an agent loop. Its environment points its
OpenAI and Anthropic clients at the gateway.
"""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.settings import GatewaySettings

_LOOPBACK_FOR_WILDCARD = {"http://0.0.0.0:": "http://127.0.0.1:", "http://[::]:": "http://[::1]:"}


class Harness:
    """The harness's process. It is in the gateway's process group, so a kill of the group ends both."""

    def __init__(self, settings: GatewaySettings, url: str, environment: Mapping[str, str]) -> None:
        for wildcard, local in _LOOPBACK_FOR_WILDCARD.items():
            url = url.replace(wildcard, local)
        self._command = settings.command
        urls = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "RL_CHECKPOINT_GATEWAY": url}
        # LangChain and litellm prefer OPENAI_API_BASE, so a value of the user's would bypass the gateway.
        urls["OPENAI_API_BASE"] = f"{url}/v1"
        # The clients refuse to start without a key. A key that the user has set is kept.
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), settings.key or "unused")
        self._environment = keys | dict(environment) | urls
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, serving: asyncio.Task[None]) -> int:
        """Runs the harness to its end, and returns its status as a shell would report it.

        If the gateway's task `serving` ends first, the harness gets SIGTERM, and later SIGKILL.
        """
        try:
            process = await asyncio.create_subprocess_exec(*self._command, env=self._environment)
        except OSError as error:
            raise CheckpointError(f"cannot run {self._command[0]!r}: {error.strerror}") from None
        self._process = process
        ended = asyncio.create_task(process.wait())
        await asyncio.wait([ended, serving], return_when=asyncio.FIRST_COMPLETED)
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.forward_signal(number)
            await asyncio.wait([ended], timeout=config.CLOSE_TIMEOUT)
        status = await ended
        return status if status >= 0 else 128 - status

    def forward_signal(self, number: signal.Signals) -> None:
        """Sends a signal to the harness, but not a terminal's Ctrl-C, which the whole group already got."""
        if (
            self._process
            and self._process.returncode is None
            and not (number == signal.SIGINT and _is_in_foreground())
        ):
            with suppress(ProcessLookupError):
                self._process.send_signal(number)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
