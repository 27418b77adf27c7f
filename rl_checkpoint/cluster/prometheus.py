"""A capture's metrics, as Ray's. Ray serves them to Prometheus from each node."""

from ray.util.metrics import Counter, Gauge

from rl_checkpoint.capture.counters import COUNTERS, GAUGES
from rl_checkpoint.capture.interface import CaptureInterface
from rl_checkpoint.config import PUBLISH_EVERY
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.pool import spawn_or_raise


def publish(capture: CaptureInterface) -> None:
    """Keep publishing from a thread, until the capture is closed."""

    def arguments(name: str, description: str) -> tuple[str, str, tuple[str]]:
        return f"rl_checkpoint_{name.replace('/', '_')}", description, ("capture",)

    counters = {name: Counter(*arguments(name, text)) for name, text in COUNTERS.items()}
    gauges = {name: Gauge(*arguments(name, text)) for name, text in GAUGES.items()}
    tags = {"capture": capture.name}

    def run() -> None:
        before = dict.fromkeys(COUNTERS, 0.0)
        while not capture.closed:
            Clock().sleep(PUBLISH_EVERY)
            now = capture.progress().metrics
            for name, counter in counters.items():
                if now[name] > before[name]:
                    counter.inc(now[name] - before[name], tags)
            for name, gauge in gauges.items():
                gauge.set(now[name], tags)
            before = now

    spawn_or_raise(run)
