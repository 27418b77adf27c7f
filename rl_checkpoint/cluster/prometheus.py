"""A capture's metrics, as Ray's. Ray serves them to Prometheus from each node."""

import threading
import time

from ray.util.metrics import Counter, Gauge

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.capture.counters import COUNTERS, GAUGES

_EVERY = 2.0


def publish(capture: Capture) -> None:
    """From a thread, until the capture is closed."""

    def arguments(name: str, description: str) -> tuple[str, str, tuple[str]]:
        return f"rl_checkpoint_{name.replace('/', '_')}", description, ("capture",)

    counters = {name: Counter(*arguments(name, text)) for name, text in COUNTERS.items()}
    gauges = {name: Gauge(*arguments(name, text)) for name, text in GAUGES.items()}
    tags = {"capture": capture.name}

    def run() -> None:
        before = dict.fromkeys(COUNTERS, 0.0)
        while not capture._calls.closed:
            time.sleep(_EVERY)
            now = capture.metrics()
            for name, counter in counters.items():
                if now[name] > before[name]:
                    counter.inc(now[name] - before[name], tags)
            for name, gauge in gauges.items():
                gauge.set(now[name], tags)
            before = now

    threading.Thread(target=run, name="rl-checkpoint-metrics", daemon=True).start()
