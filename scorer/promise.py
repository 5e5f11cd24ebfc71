"""What one request is owed, and how much it matters beside the others."""

from dataclasses import dataclass

from msgspec import Struct

from scorer.calibrate.demand import Rank
from scorer.calibrate.outputs import Lengths


@dataclass(slots=True, eq=False)
class Flow:
    """One tenant's requests of one class and urgency."""

    rank: Rank = ()  # Lower goes first. It changes as the tenant uses more or less.


class Promise(Struct, frozen=True, gc=False):
    flow: Flow
    first_token_by: float
    token_seconds: float
    value: float  # What its miss counts for: 1 at the usual size, and 0 in the background.
    outputs: Lengths
