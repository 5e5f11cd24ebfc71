"""Whether the router shares its pods with replicas that tell it nothing, to judge by load it did not send."""

from typing import Final

_SHARED_POOL_SHARE: Final = 0.4
_MOST_REPLICAS: Final = 16
_SCRAPES_REMEMBERED: Final = 30
# A router that is starting, or taking over from another, sees such load for a moment.
_SCRAPES_TO_BELIEVE: Final = 20


class Company:
    def __init__(self) -> None:
        self.present = False
        self._own = self._foreign = self._shared_for = 0.0

    def scraped(self, own: int, foreign: float, engines: int) -> None:
        fading = 1 - 1 / (_SCRAPES_REMEMBERED * engines + 1)
        self._own, self._foreign = self._own * fading + own, self._foreign * fading + foreign
        load = self._foreign + self._own + engines
        shared = self._foreign > _SHARED_POOL_SHARE * load and self._own * _MOST_REPLICAS > load
        self._shared_for = self._shared_for + 1 / engines if shared else 0.0
        self.present = self._shared_for > _SCRAPES_TO_BELIEVE
