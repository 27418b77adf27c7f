"""A capture inside a Ray actor, and how a `Checkpointer` finds it from the actor's handle."""

import time
from functools import partial
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.experimental import internal_kv

from rl_checkpoint.checkpoint.handles import LocalMember, Member, SilentError, member_of
from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.cluster import channel, prometheus
from rl_checkpoint.cluster.remote import RemoteMember, respond
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import codec
from rl_checkpoint.runtime import checks

_NAMESPACE = b"rl_checkpoint"
_POLL = 0.05


class CaptureActor:
    """Derive your rollout actor from this, and pass its handle wherever a `Checkpointer` takes captures.

    The `Checkpointer` is answered by threads of the capture's own, however busy the actor's methods are.
    """

    def __init__(self, spec: CaptureSpec) -> None:
        if not isinstance(spec, CaptureSpec):
            raise InvalidTypeError(f"a CaptureActor takes run.capture_spec(name), not {checks.shown(spec)}")
        self.capture = spec.open()
        actor_id = ray.get_runtime_context().get_actor_id() if ray.is_initialized() else None
        if actor_id is not None:
            host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
            address = channel.serve(host, partial(respond, LocalMember(self.capture)))
            internal_kv._internal_kv_put(actor_id, codec.pack(address), namespace=_NAMESPACE)
            prometheus.publish(self.capture)


def _member(handle: "ActorHandle[Any]") -> Member:
    actor_id = handle._actor_id.hex()
    label = f"actor {handle._ray_actor_creation_function_descriptor.class_name} {actor_id}"

    def locate(deadline: float) -> channel.Address:
        """An actor posts its address when it starts, and again when Ray restarts it."""
        ready: Any = None
        has_started = False
        while not (posted := internal_kv._internal_kv_get(actor_id, namespace=_NAMESPACE)):
            if has_started:
                raise InvalidTypeError(
                    f"{label} has no capture: derive it from CaptureActor, and call super().__init__(spec)"
                )
            if time.monotonic() >= deadline:
                raise SilentError(f"{label} has not started yet")
            ready = ready or handle.__ray_ready__.remote()
            has_started = _has_started(ready, label)
        return channel.Address(*codec.unpack(posted))

    return RemoteMember(label, locate)


def _has_started(ready: Any, label: str) -> bool:
    try:
        ray.get(ready, timeout=_POLL)
    except TimeoutError:
        return False
    except RayError as error:
        raise SilentError(f"{label} died before it opened its capture: {error}") from None
    return True


member_of.register(ActorHandle, _member)
