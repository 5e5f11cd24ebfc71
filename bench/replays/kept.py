"""Where a result is kept on disk: in a folder for the code that made it, under a name for its inputs."""

import ast
import hashlib
import inspect
import textwrap
from dataclasses import fields
from functools import cache
from pathlib import Path

import msgspec

from sim.baselines.catalogue import rule_of
from sim.engine.profile import Profile
from sim.scenario.setup import Setup
from sim.traces.mixing import parts_of
from sim.traces.trace import Trace

ROOT = Path(__file__).parents[2]

_SIMULATOR = (
    "scorer/objectives.py",
    *(f"sim/engine/{name}.py" for name in ("batch", "pool", "request", "scheduler")),
    *(f"sim/replay/{name}.py" for name in ("arrivals", "clients", "loop", "measure")),
    *(f"sim/scenario/{name}.py" for name in ("schedule", "setup")),
)
_BY_KIND = {
    "probe": "sim/replay/probe.py",
    "result": "sim/replay/figures.py",
    "fates": "bench/replays/fates.py",
}
_BASELINES = tuple(f"sim/baselines/{name}.py" for name in ("ledgers", "line", "programs"))
_OURS = ("scorer/**/*.py", "sim/replay/production.py", "sim/replay/prompts.py")


@cache
def folder_of(policy: str, kind: str) -> Path:
    """A baseline's results outlast changes to our policy, and to baselines that it does not build on."""
    patterns = (*_SIMULATOR, _BY_KIND[kind], *(_OURS if policy == "default" else _BASELINES))
    files = {file for pattern in patterns for file in ROOT.glob(pattern)}
    if policy != "default":
        rules = [rule for rule in rule_of(policy).__mro__ if rule.__module__.startswith("sim.baselines")]
        files |= {Path(inspect.getfile(rule)).resolve() for rule in rules}
    sources = [inspect.getsource(Trace.block_ids), *(file.read_text() for file in sorted(files))]
    return Path(policy, f"{kind}-{_digest([_essence(source) for source in sources])}")


def name_of(trace: Trace, setup: Setup, settings: object) -> str:
    usual = Setup()
    given = {
        field.name: getattr(setup, field.name)
        for field in fields(Setup)
        if getattr(setup, field.name) != getattr(usual, field.name)
    }
    return _digest([_trace_digest(trace), given | {"profile": _behaviour(setup.profile)}, settings]) + ".json"


def _behaviour(profile: Profile) -> list[float]:
    """What an engine takes from its profile, whatever the fields and the formula behind it."""
    sizes = [profile.cache_tokens, profile.max_batch_tokens, profile.max_running, profile.offload_tokens]
    counts = [2**power for power in range(14)]
    steps = [profile.batch_seconds(n, 1000 * n, n + more) for n in counts for more in (0, 100, 4000)]
    return [
        *sizes,
        profile.offload_token_seconds,
        *steps,
        *(profile.prefill_seconds(8 * n, n) for n in counts),
    ]


@cache
def _trace_digest(trace: Trace) -> str:
    """Of what was read, so that a reader may change as long as it reads the same."""
    requests = [
        (r.at, r.prompt_tokens, r.output_tokens, r.conversation, r.after, r.path, r.tenant, r.priority)
        for r in trace.requests
    ]
    parts = [(part.traffic_class, len(part.numbers), part.closed_loop) for part in parts_of(trace)]
    return _digest([trace.block_tokens, trace.segments.tokens, requests, parts])


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:24]


@cache
def _essence(source: str) -> str:
    """Blind to layout, comments, docstrings and imports."""
    return ast.dump(_WithoutWords().visit(ast.parse(textwrap.dedent(source))))


class _WithoutWords(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        return None
