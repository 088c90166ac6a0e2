"""How each request ended: a log line, its span's last facts, and a count if it failed."""

import logging
import time
from dataclasses import asdict

from opentelemetry.trace import Span, StatusCode

from router.access import Caller
from router.metrics import Metrics
from router.reply import Reply

log = logging.getLogger(__name__)


def record_end(caller: Caller, reply: Reply | None, outcome: str, span: Span, metrics: Metrics) -> None:
    """An error's own text is left out, since it may quote the request."""
    facts: dict[str, str | int | float] = {"request_id": caller.request_id, "tenant": caller.tenant}
    if reply:
        facts |= asdict(reply.usage)
        if reply.is_finished:
            outcome = "finished"
            facts |= asdict(reply.choices[0].timeline.timings())
    if outcome != "finished":
        metrics.failed(outcome)
        span.set_status(StatusCode.ERROR, outcome)
    seconds, counts = time.monotonic() - caller.arrived, ""
    if reply:
        counts = ": {prompt_tokens} tokens in, {completion_tokens} out".format(**facts)
    log.info("%s after %.2f s%s", outcome, seconds, counts, extra=facts | {"outcome": outcome})
    span.set_attributes(facts)
    span.end()
