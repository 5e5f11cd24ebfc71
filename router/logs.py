"""JSON lines on standard error. Fields are given by name, and never hold a prompt, a salt or a key."""

import logging
import traceback
from datetime import UTC, datetime

import msgspec
from aiohttp.http import HttpProcessingError

_logger = logging.getLogger("prefix_router")


def log(event: str, level: int = logging.INFO, /, **fields: object) -> None:
    _logger.log(level, event, extra={"fields": fields})


def warn(event: str, /, **fields: object) -> None:
    log(event, logging.WARNING, **fields)


def log_fault(event: str, /, **fields: object) -> None:
    """Log the exception being handled."""
    _logger.exception(event, extra={"fields": fields})


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            # An exception's message may quote the request, so only its type and place are given.
            line["error"] = record.exc_info[0].__name__
            line["traceback"] = "".join(traceback.format_tb(record.exc_info[2]))
        return msgspec.json.encode(line, enc_hook=str).decode()


def _is_ours_to_fix(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for every request that is not HTTP."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    handler.addFilter(_is_ours_to_fix)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    _logger.setLevel(logging.INFO)
