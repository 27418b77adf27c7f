"""`rl-checkpoint serve`: the gateway's flags, its signals, and the choice between one process and Ray.

The gateway is an HTTP proxy in front of inference servers, which it calls upstreams. It stores each
generation while it grows. The proxy itself is in `rl_checkpoint.gateway`.
"""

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
from rl_checkpoint.gateway.settings import BACKLOG, KEY_VARIABLE, GatewaySettings

MODULES = ("aiohttp", "msgspec", "prometheus_client", "re2", "zstandard")
"""The modules that the extra `gateway` installs."""
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_PORT_WAIT_SECONDS = 10.0
"""How long to wait for the port, which the replicas of a killed gateway hold for a few seconds."""


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds the command and its flags to the parser."""
    parser = commands.add_parser(
        "serve",
        help="run a gateway in front of vLLM or SGLang that saves generations as they grow",
        description="Runs a gateway that answers as your inference servers would, and saves each generation "
        "while it grows. If a server dies, its requests continue on another. If the gateway or its client "
        f"dies, a retry continues from the saved tokens. If {KEY_VARIABLE} is set, clients must send "
        "that key.",
    )
    parser.add_argument(
        "--store",
        required=True,
        help="where generations are saved: a directory, or a URL such as s3://bucket/prefix (required)",
    )
    parser.add_argument(
        "--upstream",
        action="append",
        default=[],
        metavar="URL",
        help="an inference server's URL, without /v1; may be repeated (default: none, until servers join by "
        "POST /workers)",
    )

    def option(name: str, text: str, **options: Any) -> None:
        """Adds the flag for a field of the gateway's settings, with that field's default and type."""
        default = getattr(GatewaySettings, name.replace("-", "_"))
        if isinstance(default, bool):
            options["action"] = "store_true"
            text += " (default: off)"
        elif default is not None:
            options["type"] = type(default)
            text += f" (default: {default})"
        parser.add_argument(f"--{name}", default=default, help=text, **options)

    option("host", f"the address to listen on; any but loopback needs {KEY_VARIABLE} or --trusted-network")
    option("port", "the port to listen on; 0 picks a free one", metavar="N")
    option("trusted-network", "need no key on any --host; whoever reaches the port can then change weights")
    option(
        "stall-seconds",
        "move a server's requests to another once it has made no progress for this long",
        metavar="SECONDS",
    )
    for kind, effect in (("update", "replaces the weights"), ("broadcast", "changes no weights")):
        parser.add_argument(
            f"--{kind}-route",
            action="append",
            default=[],
            metavar="PATH",
            help=f"a route that your trainer adds to the servers, and that {effect}; a request to it goes to "
            "every server; may be repeated (default: only the known routes)",
        )
    option("stream-every", "the time between saves of new tokens", metavar="SECONDS")
    option("replay", "the clients have restarted on the same weights: answer them from the saved generations")
    option("require-recorded", "refuse a generation that cannot be saved, instead of passing it through")
    option("hide-aborts", "continue a request that a server aborts, unless it was aborted by its id")
    option(
        "adapter-suffix",
        "matches the end of a LoRA adapter's name that only gives its version, such as '-v\\d+' (default: "
        "none; TRL's names need none)",
        metavar="REGEX",
    )
    option(
        "catch-up-steps",
        "keep the generations of this many training steps after the trainer's last save, for its restart",
        metavar="N",
    )
    option(
        "catch-up-wait",
        "how long a replayed request waits for a restarted trainer to report its next step",
        metavar="SECONDS",
    )
    option(
        "keep-versions",
        "delete a saved generation after this many weight updates, unless a restart would need it",
        metavar="N",
    )
    option("keep-seconds", "delete saved generations at this age", metavar="SECONDS")
    option("keep-bytes", "delete the oldest generations when all together take more bytes", metavar="N")
    option(
        "replicas",
        "how many processes share the port; several run on Ray, at RAY_ADDRESS or in a local cluster",
        metavar="N",
    )
    parser.add_argument(
        "command",
        nargs="*",
        metavar="-- COMMAND",
        help="a program to run with OPENAI_BASE_URL set to the gateway; it is answered as under --replay, "
        "and the gateway exits with its status (default: serve until a signal)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Serves until a signal or the end of the harness, and returns the exit status."""
    given: dict[str, Any] = {
        field.name: getattr(args, field.name)
        for field in dataclasses.fields(GatewaySettings)
        if field.name in args
    }
    store = args.store if "://" in args.store else os.path.abspath(os.path.expanduser(args.store))
    given |= {"store": store, "command": tuple(args.command), "key": os.environ.get(KEY_VARIABLE, "").strip()}
    given |= {"update_routes": tuple(args.update_route), "broadcast_routes": tuple(args.broadcast_route)}
    require("gateway", *MODULES)
    settings = GatewaySettings(**given, upstreams=tuple(url.rstrip("/") for url in args.upstream))
    if settings.command and not shutil.which(settings.command[0]):
        raise CheckpointError(f"cannot run {settings.command[0]!r}: there is no such program")
    environment = dict(os.environ)  # Copied now, so that the harness does not get Ray's variables.
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings))
        import asyncio

        from rl_checkpoint.gateway.service import Service, prepare_process
        from rl_checkpoint.gateway.worker_routes import checked_root

        for url in settings.upstreams:
            checked_root(url)
        if settings.replicas > 1:
            listener.close()  # The replicas bind the port themselves.
        service: Any = Service(settings, listener) if settings.replicas == 1 else _on_ray(settings, stack)
        prepare_process()
        return asyncio.run(_serve(service, settings, environment))


def _listen(settings: GatewaySettings) -> socket.socket:
    """Binds the port. This is done before all else, for two reasons.

    During a restart, a client's retry then waits in the backlog, where a refused connection would use up its
    tries. And if another gateway has the port, this one fails before opening the store, which would stop the
    other one from writing.
    """
    deadline = time.monotonic() + _PORT_WAIT_SECONDS * (settings.replicas > 1)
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


def _on_ray(settings: GatewaySettings, stack: ExitStack) -> object:
    """Connects to Ray until `stack` closes, and returns a service whose replicas are actors."""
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


async def _serve(service: Any, settings: GatewaySettings, environment: dict[str, str]) -> int:
    """Runs the service, and the harness if there is one, and handles signals. Returns the exit status."""
    import asyncio

    from rl_checkpoint.cli.harness import Harness

    port = await service.start()
    loop = asyncio.get_running_loop()
    if settings.command:
        await service.warm_up()
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{port}"
    running = asyncio.create_task(service.run())
    saves = set()  # The loop holds tasks only weakly, so this keeps them from being collected.
    draining: set[asyncio.Task[None]] = set()
    harness = Harness(settings, url, environment) if settings.command else None

    async def drain() -> None:
        """Lets open requests finish. A save starts at once, since SIGKILL may follow at any moment."""
        await asyncio.gather(service.save(), service.drain(), return_exceptions=True)
        running.cancel()

    def on_signal(number: signal.Signals) -> None:
        # SIGUSR1 and SIGUSR2 are a scheduler's warning to the trainer, which still needs the gateway for its
        # last step. A harness needs the gateway until it exits. So in both cases the gateway only saves.
        if harness or number in (signal.SIGUSR1, signal.SIGUSR2):
            saves.add(asyncio.create_task(service.save()))
        elif draining:  # A second signal ends the wait for open requests.
            running.cancel()
        else:
            draining.add(asyncio.create_task(drain()))
        if harness:
            harness.forward_signal(number)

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
        finally:  # If serving ended with an error, raise that: it is also why `stop` could not save.
            if not running.cancelled():
                running.result()
