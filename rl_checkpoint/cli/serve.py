"""`rl-checkpoint serve`: the gateway's flags, its signals, and the choice between one process and Ray."""

import argparse
import dataclasses
import errno
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import ExitStack
from typing import Any

from rl_checkpoint.cli.terminal import require
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.settings import BACKLOG, KEY_VARIABLE, Settings

MODULES = ("aiohttp", "msgspec", "prometheus_client", "re2", "zstandard")
"""What the extra `gateway` installs."""
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_REPLICAS_LINGER = 10.0
"""The replicas of a gateway that was killed hold its port for a few seconds."""


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "serve",
        help="stand in front of vLLM or SGLang, and make its generations durable",
        description="Answers as the upstreams would, and records each generation while it grows. A request "
        f"outlives its server, and a retry or a replay goes on from its tokens. With {KEY_VARIABLE} set, "
        "clients must bring that key.",
    )
    parser.add_argument("--store", required=True, help="a directory, or a URL such as s3://bucket/prefix")
    parser.add_argument(
        "--upstream",
        action="append",
        default=[],
        metavar="URL",
        help="a server's root, without /v1; repeat it for several, or let servers join by POST /workers",
    )

    def option(name: str, text: str, **options: Any) -> None:
        default = getattr(Settings, name.replace("-", "_"))
        if isinstance(default, bool):
            options["action"] = "store_true"
        elif default is not None:
            options["type"], text = type(default), f"{text} (default: {default})"
        parser.add_argument(f"--{name}", default=default, help=text, **options)

    option("host", f"the address to listen on; any but loopback needs {KEY_VARIABLE} or --trusted-network")
    option("port", "the port to listen on; 0 picks a free one", metavar="N")
    option("trusted-network", "need no key, since all who can reach the port may change the servers' weights")
    option("stall-seconds", "how long a server may hold requests without progress", metavar="SECONDS")
    for kind, effect in (("update", "replaces the weights"), ("broadcast", "changes no weights")):
        parser.add_argument(
            f"--{kind}-route",
            action="append",
            default=[],
            metavar="PATH",
            help=f"a trainer's own route that goes to every server, and {effect}; repeat it for several",
        )
    option("stream-every", "the time between background saves", metavar="SECONDS")
    option("replay", "the clients have started over on the same weights, so give them their stored calls")
    option("require-recorded", "refuse a generation that would pass through unrecorded")
    option("hide-aborts", "go on with a request that an upstream aborts, unless it was aborted by its id")
    option("adapter-suffix", "the end of an adapter's name that only gives its version", metavar="REGEX")
    option("catch-up-steps", "of how many steps after a save the calls are kept for a restart", metavar="N")
    option("catch-up-wait", "how long a replayed call waits for the trainer's next step", metavar="SECONDS")
    option("keep-versions", "calls that no restart needs expire after this many weight updates", metavar="N")
    option("keep-seconds", "calls expire at this age", metavar="SECONDS")
    option("keep-bytes", "the oldest calls expire when all together are larger", metavar="N")
    option(
        "replicas",
        "processes that share the port, on Ray: the cluster at RAY_ADDRESS, or a local one",
        metavar="N",
    )
    parser.add_argument(
        "command",
        nargs="*",
        metavar="-- COMMAND",
        help="a harness to run, with OPENAI_BASE_URL set and replay open; the gateway exits with its status",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    given: dict[str, Any] = {
        field.name: getattr(args, field.name) for field in dataclasses.fields(Settings) if field.name in args
    }
    store = args.store if "://" in args.store else os.path.abspath(os.path.expanduser(args.store))
    given |= {"store": store, "command": tuple(args.command), "key": os.environ.get(KEY_VARIABLE, "").strip()}
    given |= {"update_routes": tuple(args.update_route), "broadcast_routes": tuple(args.broadcast_route)}
    require("gateway", *MODULES)
    settings = Settings(**given, upstreams=tuple(url.rstrip("/") for url in args.upstream))
    if settings.command and not shutil.which(settings.command[0]):
        raise CheckpointError(f"cannot run {settings.command[0]!r}: there is no such program")
    environment = dict(os.environ)  # A local Ray cluster adds its own variables, which are not the harness's.
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings))
        import asyncio

        from rl_checkpoint.gateway.service import Service, prepare_process
        from rl_checkpoint.gateway.worker_routes import checked_root

        for url in settings.upstreams:
            checked_root(url)
        if settings.replicas > 1:
            listener.close()
        service: Any = Service(settings, listener) if settings.replicas == 1 else _on_ray(settings, stack)
        prepare_process()
        return asyncio.run(_serve(service, settings, environment))


def _listen(settings: Settings) -> socket.socket:
    """It comes first, so that a client's retry waits for a restart, where a refusal would use up its tries.

    Opening the store would also fence a gateway that already serves on this port.
    """
    deadline = time.monotonic() + _REPLICAS_LINGER * (settings.replicas > 1)
    while True:
        try:
            family = socket.getaddrinfo(settings.host, settings.port)[0][0]
            return socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() >= deadline:
                raise CheckpointError(
                    f"cannot listen on {settings.host} port {settings.port}: {error.strerror}"
                ) from None
        time.sleep(0.2)


def _on_ray(settings: Settings, stack: ExitStack) -> object:
    require("ray", "ray")
    import ray

    from rl_checkpoint.cluster import local_cluster
    from rl_checkpoint.gateway.on_ray import RayService

    # Ray's processes inherit the mask, so a signal to the whole process group leaves them running.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        stack.enter_context(ray.init() if "RAY_ADDRESS" in os.environ else local_cluster())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return RayService(settings)


async def _serve(service: Any, settings: Settings, environment: dict[str, str]) -> int:
    import asyncio

    from rl_checkpoint.cli.harness import Harness

    port, loop = await service.start(), asyncio.get_running_loop()
    if settings.command:
        await service.warm_up()
    url = f"http://{f'[{settings.host}]' if ':' in settings.host else settings.host}:{port}"
    running, saves = asyncio.create_task(service.run()), set()
    draining: set[asyncio.Task[None]] = set()
    harness = Harness(settings, url, environment) if settings.command else None

    async def drain() -> None:
        """It saves first, since SIGKILL may follow at any moment."""
        await asyncio.gather(service.save(), service.drain(), return_exceptions=True)
        running.cancel()

    def on_signal(number: signal.Signals) -> None:
        # A scheduler's warning is meant for the trainer, which still needs the gateway for its last step.
        if harness or number in (signal.SIGUSR1, signal.SIGUSR2):
            saves.add(asyncio.create_task(service.save()))
        elif draining:
            running.cancel()
        else:
            draining.add(asyncio.create_task(drain()))
        if harness:
            harness.pass_on(number)

    hang_up = [signal.SIGHUP] if harness and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    for number in (*_SIGNALS, *hang_up):
        loop.add_signal_handler(number, on_signal, number)
    # The standard output is the harness's, if there is one.
    print(f"serving on {url}", file=sys.stderr if harness else sys.stdout, flush=True)
    try:
        if harness:
            return await harness.run(running)
        await asyncio.wait([running])
        return 0
    finally:
        running.cancel()
        await asyncio.wait([running])
        try:
            await service.stop()
        finally:  # What ended the serving is also why the last save failed.
            if not running.cancelled():
                running.result()
