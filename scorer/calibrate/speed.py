"""How long an engine takes, learned from the timing of its replies.

Time is a sum of six kinds of work, each at its own rate. The rates start as those of an 8B model on one H100,
and a Kalman filter follows their logarithms, so none can turn negative.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import Final, NamedTuple

from scorer.units import Seconds


class Work(NamedTuple):
    """Amounts of each kind of work, or the seconds that one unit of each takes."""

    steps: float
    experts: float  # The share of a sparse model's experts that a step's batch wakes.
    sequences: float  # Decoded tokens.
    context: float  # Tokens read by those.
    tokens: float  # Prefilled.
    attention: float  # Prefilled tokens, each times its position.


STEP_TOKENS: Final = 8192
REFERENCE: Final = Work(6.5e-3, 1.5e-3, 15e-6, 50e-9, 30e-6, 1e-9)
_HALF_OF_EXPERTS: Final = 32  # The batch that wakes about half of them.
_DECODE_KINDS: Final = 4
_TYPICAL_STEP: Final = Work(1, 0.3, 16, 100_000, 0, 0)
_TYPICAL_PROMPT: Final = Work(0, 0, 0, 0, 8192, 8192**2 / 2)

# Variances of the logarithms: of all rates together, of prefill against decode, and of each rate alone.
_DOUBT_OF_ALL, _DOUBT_OF_PHASE, _DOUBT_OF_EACH = 1.0, 0.5, Work(0.3, 2.0, 1.0, 0.3, 0.3, 0.3)
_DRIFT: Final = 1e-5  # The share of that doubt which returns with each sample.
_DOUBT_AFTER_CHANGE: Final = 0.02
_NOISE: Final = 0.15
_JITTER_SECONDS: Final = 0.02
_MOST_DEVIATIONS: Final = 3.0
# On a pod that answers at once, timings are noise. The floor keeps a cached prompt worth more than that.
_FASTEST: Final = Work(0.1, 1e-3, 1e-3, 1e-3, 0.1, 0.1)
_SLOWEST: Final = 1e3
_CONVINCING_SAMPLES: Final = 8
_ALIKE: Final = 1.2
_ALIKE_NOW: Final = 1.1  # For a step with its present batch, on which objectives hang.
_FADING: Final = 0.9
_PRIOR: Final = [
    [
        _DOUBT_OF_ALL
        + _DOUBT_OF_PHASE * ((row < _DECODE_KINDS) == (column < _DECODE_KINDS))
        + own * (row == column)
        for column in range(len(REFERENCE))
    ]
    for row, own in enumerate(_DOUBT_OF_EACH)
]


def experts_woken(batch: float) -> float:
    return batch / (batch + _HALF_OF_EXPERTS)


class Speed:
    def __init__(self, rates: Work = REFERENCE) -> None:
        self._covariance, self._samples, self._last_surprise = _PRIOR, 0.0, 0.0
        self.assume(rates)

    def assume(self, rates: Sequence[float]) -> None:
        self.rates = Work(*(
            min(max(rate, least * usual), _SLOWEST * usual)
            for rate, usual, least in zip(rates, REFERENCE, _FASTEST, strict=True)
        ))  # fmt: skip
        # How many times as long as the reference it takes.
        self.prefill: float = sum(map(mul, _TYPICAL_PROMPT, self.rates)) / _REFERENCE_PROMPT
        self.decode: float = sum(map(mul, _TYPICAL_STEP, self.rates)) / _REFERENCE_STEP

    def prefill_seconds(self, cached: float, tokens: float) -> float:
        rates = self.rates
        return (tokens - cached) * (rates.tokens + rates.attention / 2 * (tokens + cached))

    def step_seconds(self, batch: float, context: float) -> float:
        fixed, experts, sequence, token, _, _ = self.rates
        return fixed + experts * batch / (batch + _HALF_OF_EXPERTS) + sequence * batch + token * context

    def differs_from(self, usual: "Speed", batch: float, context: float) -> bool:
        """Like engines must cost exactly alike, or noise would decide between them."""
        step = self.step_seconds(batch, context) / usual.step_seconds(batch, context)
        return self._samples >= _CONVINCING_SAMPLES and not (
            1 / _ALIKE < self.prefill / usual.prefill < _ALIKE
            and 1 / _ALIKE < self.decode / usual.decode < _ALIKE
            and 1 / _ALIKE_NOW < step < _ALIKE_NOW
        )

    def fade(self) -> None:
        """A dozen scrapes of an idle engine undo the evidence that it differs from the pool."""
        self._samples = _FADING * min(self._samples, 4 * _CONVINCING_SAMPLES)

    def learn(self, seconds: Seconds, work: Work) -> None:
        parts = list(map(mul, work, self.rates))
        expected = sum(parts)
        if expected <= 0 or seconds <= 0:
            return
        shares, surprise = [part / expected for part in parts], math.log(seconds / expected)
        spreads = [sum(map(mul, row, shares)) for row in self._covariance]
        noise = (_NOISE + _JITTER_SECONDS / max(seconds, expected)) ** 2
        variance = noise + sum(map(mul, shares, spreads))
        # One stalled reply moves little. A second like it shows a real change, so the doubt returns.
        excess, drift = surprise**2 / (_MOST_DEVIATIONS**2 * variance), _DRIFT
        if excess > 1:
            variance *= excess
            drift = _DOUBT_AFTER_CHANGE if surprise * self._last_surprise > 0 else _DRIFT
        self._last_surprise = surprise if excess > 1 else 0.0
        self._samples += 1
        self.assume(
            [
                rate * math.exp(spread * surprise / variance)
                for rate, spread in zip(self.rates, spreads, strict=True)
            ]
        )
        # Doubt about work that never occurs must not grow without end.
        self._covariance = [
            [
                (1 - drift) * (old - spread * other / variance) + drift * first
                for old, other, first in zip(row, spreads, prior, strict=True)
            ]
            for row, spread, prior in zip(self._covariance, spreads, _PRIOR, strict=True)
        ]


_REFERENCE_STEP: Final = sum(map(mul, _TYPICAL_STEP, REFERENCE))
_REFERENCE_PROMPT: Final = sum(map(mul, _TYPICAL_PROMPT, REFERENCE))
