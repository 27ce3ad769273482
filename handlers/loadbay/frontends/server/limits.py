"""How much the server takes from its clients, and for how long it waits for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 32 << 20
    response_bytes: int = 32 << 20
    """Also how far a stream may run ahead of its client."""
    head_bytes: int = 64 << 10
    form_fields: int = 1024
    upload_bytes: int = 1 << 30
    """Of all the bodies that are still arriving."""
    connections: int = 10_000
    queue_requests: int = 256
    """Those that wait or run for one model, unless it has a `max_queue`."""
    queue_bytes: int = 256 << 20
    read_seconds: float = 20
    """For a request's whole head, and for each pause in its body."""
    body_seconds: float = 300
    write_seconds: float = 60
    """For a client that reads none of its answer."""
    idle_seconds: int = 75
    """Longer than the 60 s after which most load balancers close an idle connection themselves."""
