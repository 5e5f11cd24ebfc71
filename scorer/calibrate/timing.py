"""What one engine's replies have shown of its speed, and which speed to forecast with."""

import math
from typing import Final

from scorer.calibrate.speed import REFERENCE, Speed, Work
from scorer.units import Seconds

# A first token this much later than the one before it shows that requests queue.
_QUEUEING_FACTOR: Final = 1.25
_QUEUEING_SECONDS: Final = 0.05
# Once an engine's speed is known, more samples would cost time and teach nothing.
_SAMPLES_TO_KNOW: Final = 100
_SECONDS_BETWEEN_SAMPLES: Final = 0.5


class Timing:
    def __init__(self, pool: Speed) -> None:
        self.own = Speed(pool.rates)
        self.speed = self._pool = pool  # The pool's speed, unless its own is clearly different.
        self.serial_share = 1.0
        """The share of a prefill's time that others are known to wait for. The rest may be mere latency."""
        self._serial_slowness, self._last_ttft = 1.0, 0.0
        self._samples, self._sampled_at = 0, -math.inf

    def learn(self, seconds: Seconds, work: Work, now: float) -> bool:
        """Whether the sample was used."""
        self._samples += 1
        if now - self._sampled_at < _SECONDS_BETWEEN_SAMPLES * min(1.0, self._samples / _SAMPLES_TO_KNOW):
            return False
        self._sampled_at = now
        self.own.learn(seconds, work)
        self._pool.learn(seconds, work)
        return True

    def learn_first_token(self, ttft: float, overlapped: bool) -> None:
        if overlapped and ttft > _QUEUEING_FACTOR * self._last_ttft + _QUEUEING_SECONDS:
            self.saw_queue()
        self._last_ttft = ttft

    def saw_queue(self) -> None:
        """Requests do wait for each other here, so its slowness is not mere latency."""
        self._serial_slowness += max(0.0, self.speed.prefill - self._serial_slowness) / 2

    def choose_speed(self, batch: float, context: float) -> None:
        self.speed = self.own if self.own.differs_from(self._pool, batch, context) else self._pool
        self.serial_share = min(1.0, self._serial_slowness / self.speed.prefill)

    def assume(self, prefill: float, decode: float, of_the_pool: bool) -> None:
        """Both are multiples of the reference's time."""
        *decoding, token, attention = REFERENCE
        rates = [*(rate * decode for rate in decoding), token * prefill, attention * prefill]
        for speed in (self.own, self.speed) if of_the_pool else (self.own,):
            speed.assume(rates)
