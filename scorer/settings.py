import math
from dataclasses import dataclass, field
from typing import Final

from scorer.errors import UserError
from scorer.objectives import Objective

# Clients can invent tenants and urgencies, so only this many are told apart.
MOST_TENANTS: Final = 16_384
MOST_URGENCIES: Final = 16
POLICIES: Final = ("default", "round-robin", "least-requests")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    policy: str = "default"
    objective: Objective = field(default_factory=Objective)
    ledger_tokens: int | None = None
    """None starts from the size that each pod advertises, and corrects it from the pod's hits."""
    ledger_adapts: bool = False  # Treat `ledger_tokens` as a starting size, to be corrected likewise.
    max_wait: float = math.inf
    max_waiting: int = 4096
    max_waiting_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise UserError(f"unknown policy {self.policy!r}; choose from {', '.join(POLICIES)}")
        if self.ledger_tokens is not None and self.ledger_tokens <= 0:
            raise UserError("the ledger's size must be a positive number of tokens, or auto")
        if not self.max_wait >= 0:
            raise UserError("the longest wait must be 0 or more seconds")

    def has_room_to_wait(self, waiting: int, held_bytes: int, body_bytes: int) -> bool:
        """Whether one more request may join those that wait."""
        return waiting < self.max_waiting and held_bytes + body_bytes <= self.max_waiting_bytes


def ledger_tokens_of(text: str) -> int | None:
    """Read `--ledger-tokens`."""
    if text.strip().lower() == "auto":
        return None
    try:
        # Helm renders large numbers as 4.4e+05.
        return int(float(text.replace(",", "")))
    except (ValueError, OverflowError):
        raise UserError(f"--ledger-tokens takes auto or a number of tokens, not {text!r}") from None


def max_wait_of(text: str) -> float:
    """Read `--max-wait`."""
    try:
        return math.inf if text.strip().lower() == "off" else float(text)
    except ValueError:
        raise UserError(f"--max-wait takes off or a number of seconds, not {text!r}") from None
