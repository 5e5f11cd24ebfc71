"""A model of one vLLM engine: the ground truth that ledgers are scored against."""

from sim.engine.profile import Profile, load_profile
from sim.engine.request import EngineRequest, Event, EventKind
from sim.engine.scheduler import Engine, Stats

__all__ = ["Engine", "EngineRequest", "Event", "EventKind", "Profile", "Stats", "load_profile"]
