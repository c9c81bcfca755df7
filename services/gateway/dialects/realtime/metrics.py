"""The metrics of live sessions. Their items and responses are also counted as requests."""

from prometheus_client import CollectorRegistry, Counter, Gauge

_REASONS = ("requested", "skipped", "unchanged", "truncated", "failed")


class SessionMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.open = Gauge("foveal_sessions", "Live sessions that are open.", registry=registry)
        dropped = Counter(
            "foveal_session_items_dropped",
            "Items that left a session or never joined it.",
            ["reason"],
            registry=registry,
        )
        self.dropped = {reason: dropped.labels(reason) for reason in _REASONS}
