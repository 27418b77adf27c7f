"""`CaptureActor`, which puts a capture into a Ray actor, and the code by which the driver finds it.

The driver does not call the actor's methods, which may all be busy generating. It connects to a TCP port of
the actor (`channel.py`). The actor posts that address in Ray's key-value store under its actor id when it
starts, and again when Ray restarts it.
"""

from functools import partial
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError, RayError
from ray.experimental import internal_kv
from ray.util.metrics import Counter, Gauge

from rl_checkpoint.capture.capture import interface_of
from rl_checkpoint.capture.interface import CaptureInterface
from rl_checkpoint.capture.protocol import COUNTERS, GAUGES
from rl_checkpoint.checkpoint.handles import CaptureHandle, CaptureSpec, LocalHandle, SilentError, handle_of
from rl_checkpoint.cluster import channel
from rl_checkpoint.cluster.remote import RemoteHandle, respond
from rl_checkpoint.config import CLOSE_TIMEOUT, PUBLISH_EVERY
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import codec
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn, spawn_or_raise

_NAMESPACE = b"rl_checkpoint"

_last_seen: dict[str, channel.ChannelAddress] = {}
"""Each actor's address as this process last read it. It is used once the posted one has been withdrawn."""


class CaptureActor:
    """A base class for a Ray actor that generates rollouts.

    Pass the actor's handle wherever a `Checkpointer` takes captures. The capture answers the `Checkpointer`
    from threads of its own, however busy the actor's methods are.

    Args:
        spec: The result of `Checkpointer.capture_spec`.
        ports: The TCP ports to try, in order. The driver must be able to reach the one that is used. By
            default the system chooses a free port.

    Attributes:
        capture: The actor's `Capture`. Give it to the engine.

    Raises:
        TypeError: `spec` is not a `CaptureSpec`.
        ValueError: `ports` is not a range within 1 to 65535.
        CheckpointError: None of `ports` is free.
    """

    def __init__(self, spec: CaptureSpec, *, ports: range | None = None) -> None:
        if not isinstance(spec, CaptureSpec):
            raise InvalidTypeError(f"a CaptureActor takes run.capture_spec(name), not {checks.shown(spec)}")
        ports = channel.checked_ports(ports)
        self.capture = spec.open()
        actor_id = ray.get_runtime_context().get_actor_id() if ray.is_initialized() else None
        if actor_id is not None:
            host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
            interface = interface_of(self.capture)
            address = channel.serve(host, partial(respond, LocalHandle(self.capture), interface.clock), ports)
            internal_kv._internal_kv_put(actor_id, codec.pack(address), namespace=_NAMESPACE)  # noqa: SLF001

            def withdraw() -> None:
                spawn(_withdraw, actor_id, [address]).wait(Deadline(Clock(), CLOSE_TIMEOUT))

            interface.on_close.append(withdraw)
            _publish_metrics(interface)


def _publish_metrics(capture: CaptureInterface) -> None:
    """Starts a thread that gives the capture's metrics to Ray, whose nodes serve them to Prometheus."""

    def arguments(name: str, description: str) -> tuple[str, str, tuple[str]]:
        return f"rl_checkpoint_{name.replace('/', '_')}", description, ("capture",)

    counters = {name: Counter(*arguments(name, text)) for name, text in COUNTERS.items()}
    gauges = {name: Gauge(*arguments(name, text)) for name, text in GAUGES.items()}
    tags = {"capture": capture.name}

    def run() -> None:
        before = dict.fromkeys(COUNTERS, 0.0)
        while not capture.closed:
            Clock().sleep(PUBLISH_EVERY)
            current = capture.progress().metrics
            for name, counter in counters.items():
                if current[name] > before[name]:
                    counter.inc(current[name] - before[name], tags)
            for name, gauge in gauges.items():
                gauge.set(current[name], tags)
            before = current

    spawn_or_raise(run)


def _posted_address(actor_id: str) -> channel.ChannelAddress | None:
    packed = internal_kv._internal_kv_get(actor_id, namespace=_NAMESPACE)  # noqa: SLF001
    return channel.ChannelAddress(*codec.unpack(packed)) if packed else None


def _withdraw(actor_id: str, addresses: list[channel.ChannelAddress]) -> None:
    """Removes an actor's posted address if it is one of `addresses`. A restarted actor's new one stays."""
    if addresses and ray.is_initialized() and _posted_address(actor_id) in addresses:
        internal_kv._internal_kv_del(actor_id, namespace=_NAMESPACE)  # noqa: SLF001


def _handle_of_actor(actor: "ActorHandle[Any]") -> CaptureHandle:
    actor_id = actor._actor_id.hex()  # noqa: SLF001
    label = f"actor {actor._ray_actor_creation_function_descriptor.class_name} {actor_id}"  # noqa: SLF001
    located: list[channel.ChannelAddress] = []

    def locate(deadline: Deadline, refused: channel.ChannelAddress | None) -> channel.ChannelAddress:
        """Waits until the actor has posted an address other than `refused`, or Ray says that it is up."""
        ready: Any = None
        is_up = False
        while (address := _posted_address(actor_id) or _last_seen.get(actor_id)) in (
            None,
            refused,
        ) and not is_up:
            if deadline.expired:
                raise SilentError(f"{label} has not started {'again' if refused else 'yet'}")
            ready = ready or actor.__ray_ready__.remote()
            try:
                ray.get(ready, timeout=Clock.poll)
                is_up = True
            except TimeoutError:
                pass
            except ActorUnavailableError:  # Ray is restarting it.
                ready = None
                deadline.clock.sleep(Clock.poll)
            except RayError as error:
                when = "is dead" if refused else "died before it opened its capture"
                raise SilentError(f"{label} {when}: {error}") from None
        if address is None:
            raise InvalidTypeError(
                f"{label} has no open capture: derive it from CaptureActor, and call super().__init__(spec)"
            )
        _last_seen[actor_id] = address
        located.append(address)
        return address

    return RemoteHandle(label, locate, partial(_withdraw, actor_id, located))


handle_of.register(ActorHandle, _handle_of_actor)
