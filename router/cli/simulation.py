"""Options and output that the commands which read traces share."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from scorer.errors import UserError

if TYPE_CHECKING:
    from sim.replay.setup import Setup
    from sim.report.blocks import Block
    from sim.traces.trace import Trace


def within(least: float, most: float) -> Any:
    """An option's check. Unlike typer's own bounds it also refuses NaN."""

    def check(value: float) -> float:
        if not least <= value <= most:
            raise BadParameter(f"{value:g} is not from {least:g} to {most:g}")
        return value

    return check


def _in(panel: str, description: str, **details: Any) -> Any:
    return Option(help=description, rich_help_panel=panel, **details)


Traces = Annotated[
    list[str],
    Argument(
        metavar="TRACE",
        help="Files, folders, tar archives or a workload: shared-prefix, chat, agent, rag, no-sharing.",
    ),
]
Speed = Annotated[float, _in("Traffic", "Times the recorded arrival rate.", callback=within(1e-3, 1e6))]
Concurrency = Annotated[
    int | None, _in("Traffic", "Conversations that run at once.", min=1, show_default="5 a pod")
]
MaxTurns = Annotated[int | None, _in("Traffic", "Cut each conversation after this many turns.", min=1)]
MaxThink = Annotated[
    float, _in("Traffic", "The longest pause between turns, in seconds.", callback=within(0, 1e9))
]
ContextLimit = Annotated[
    int, _in("Traffic", "Skip requests of more tokens than this, output included.", min=1, max=2**24)
]
Seed = Annotated[
    int, _in("Traffic", "Changes the text, ties and the order of conversations.", min=0, max=2**32)
]
UnstreamedShare = Annotated[
    float, _in("Traffic", "Share of replies that are not streamed.", callback=within(0, 1))
]
BypassShare = Annotated[
    float, _in("Traffic", "Share of requests that skip the router.", callback=within(0, 0.9))
]
SloTtft = Annotated[float, _in("Traffic", "The SLO: seconds to the first token.", callback=within(0, 1e9))]
SloToken = Annotated[float, _in("Traffic", "The SLO: mean seconds a later token.", callback=within(0, 1e9))]

Pods = Annotated[int, _in("Pods", "How many.", min=1, max=1024)]
Profile = Annotated[str, _in("Pods", "Their hardware: 8b-h100, 32b-2xh100, or a JSON file.")]
CacheTokens = Annotated[
    int | None, _in("Pods", "Each one's cache.", min=1, max=10**12, show_default="from the profile")
]
OffloadTokens = Annotated[
    int | None, _in("Pods", "Each one's offload tier.", min=0, max=10**12, show_default="from the profile")
]
BlockSize = Annotated[
    int | None, _in("Pods", "Tokens in a block.", min=1, max=65536, show_default="the trace's")
]
PodSpeeds = Annotated[str, _in("Pods", "Relative speeds, repeated over the pods: 1,0.5.")]
AdvertisedRatio = Annotated[
    float, _in("Pods", "The cache size they report, over the true one.", callback=within(0.01, 100))
]
Feedback = Annotated[
    Literal["cached", "counts", "counters"],
    _in(
        "Pods",
        "What replies tell the router: cached tokens, token counts, or nothing beyond the pods' counters.",
    ),
]

Report = Annotated[Path | None, _in("Output", "Also write an HTML report to this file.", dir_okay=False)]
Json = Annotated[
    bool, Option("--json", help="Print one JSON object in place of tables.", rich_help_panel="Output")
]
Processes = Annotated[
    int | None,
    _in("Output", "Replays to run in parallel.", min=1, max=256, show_default="the cores, at most 8"),
]


@dataclass(frozen=True, slots=True)
class Options:
    """The traffic and the pool, as `replay` and `tune` take them."""

    traces: Traces
    speed: Speed = 1.0
    concurrency: Concurrency = None
    max_turns: MaxTurns = None
    max_think: MaxThink = 60.0
    context_limit: ContextLimit = 131_072
    unstreamed_share: UnstreamedShare = 0.0
    bypass_share: BypassShare = 0.0
    slo_ttft: SloTtft = 5.0
    slo_token: SloToken = 0.1
    seed: Seed = 0
    pods: Pods = 8
    profile: Profile = "8b-h100"
    cache_tokens: CacheTokens = None
    offload_tokens: OffloadTokens = None
    block_size: BlockSize = None
    pod_speeds: PodSpeeds = "1"
    advertised_ratio: AdvertisedRatio = 1.0
    feedback: Feedback = "counts"
    report: Report = None
    json: Json = False
    processes: Processes = None

    def prepare(self) -> tuple["Trace", "Setup"]:
        from msgspec.structs import replace

        from sim.engine import load_profile
        from sim.replay.setup import Feedback, Setup, Slo
        from sim.traces.load import load_trace
        from sim.traces.trace import Limits

        check_report(self.report, self.traces)
        profile = load_profile(self.profile)
        offload_tokens = profile.offload_tokens if self.offload_tokens is None else self.offload_tokens
        setup = Setup(
            pods=self.pods,
            profile=replace(
                profile, cache_tokens=self.cache_tokens or profile.cache_tokens, offload_tokens=offload_tokens
            ),
            pod_speeds=_speeds(self.pod_speeds),
            block_tokens=self.block_size,
            speed=self.speed,
            concurrency=self.concurrency,
            feedback=Feedback(self.feedback),
            unstreamed_share=self.unstreamed_share,
            bypass_share=self.bypass_share,
            advertised_ratio=self.advertised_ratio,
            slo=Slo(self.slo_ttft, self.slo_token),
            seed=self.seed,
        )
        trace = load_trace(self.traces, Limits(self.context_limit, self.max_turns, self.max_think), self.seed)
        if setup.speed != 1 and setup.slots(trace):
            raise UserError(
                "--speed is for timestamped traces; it cannot go with conversations or --concurrency"
            )
        return trace, setup


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Options` in place of a command's first parameter."""
    traces, *common = inspect.signature(Options).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    parameters = [traces, *own, *common]

    def spread(**given: Any) -> None:
        options = Options(**{parameter.name: given.pop(parameter.name) for parameter in (traces, *common)})
        command(options, **given)

    spread.__doc__ = command.__doc__
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return spread


def _speeds(text: str) -> tuple[float, ...]:
    try:
        return tuple(within(0.01, 100)(float(speed)) for speed in text.split(","))
    except (ValueError, BadParameter):
        raise UserError(f"--pod-speeds {text}: expected numbers from 0.01 to 100, such as 1,0.5") from None


def check_report(report: Path | None, traces: list[str]) -> None:
    """Refuses, before the long run, a report that could not be written or would destroy a trace."""
    if report is None:
        return
    if not report.parent.is_dir():
        raise UserError(f"--report: there is no folder {report.parent}")
    if report.exists() and any(path.exists() and path.samefile(report) for path in map(Path, traces)):
        raise UserError(f"--report would overwrite the trace {report}")
    if not find_spec("matplotlib"):
        raise UserError("--report needs matplotlib, which the container image leaves out")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show(title: str, blocks: Iterable["Block"], as_json: object | None, report: Path | None) -> None:
    """Prints the JSON if there is any, or else the blocks."""
    import msgspec

    from sim.report.terminal import print_blocks

    blocks = list(blocks)
    if as_json is None:
        print_blocks(blocks)
    else:
        print(msgspec.json.encode(as_json).decode())
    if report:
        from sim.report.page import html_page

        report.write_text(html_page(title, blocks), encoding="utf-8", errors="replace")
        progress(f"wrote {report}")
