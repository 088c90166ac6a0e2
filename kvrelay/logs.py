"""Logs, as text or as JSON lines. Nothing that logs may pass a prompt, a reply or a key."""

import logging

from pythonjsonlogger.json import JsonFormatter

from kvrelay.settings import Settings

_OWN_PACKAGES = ("kvctl", "kvengine", "kvrelay", "kvtransfer", "kvworker", "router")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", None)
        return super().formatMessage(record) + (f" [{request_id}]" if request_id else "")


def configure_logs(component: str, settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.formatter = (
        JsonFormatter(
            ["levelname", "process", "message"],
            rename_fields={"levelname": "level", "process": "pid"},
            static_fields={"component": component},
            timestamp="time",
        )
        if settings.log_format == "json"
        else _TextFormatter(f"%(asctime)s {component} %(levelname)s %(message)s", "%H:%M:%S")
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _OWN_PACKAGES:  # Libraries stay at warnings, since their details can hold requests.
        logging.getLogger(package).setLevel(settings.log_level.upper())
