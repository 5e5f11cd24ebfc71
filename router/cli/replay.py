from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from router.cli import simulation as shared
from scorer.errors import UserError
from scorer.settings import Settings, ledger_tokens_of, max_wait_of

if TYPE_CHECKING:
    from sim.replay.live import LiveReplay
    from sim.replay.summary import Summary


@shared.with_options
def replay(
    options: shared.Options,
    policy: Annotated[
        list[str] | None,
        Option(
            help="default, a baseline such as llm-d or llm-d+exact, or all. Repeatable.",
            show_default="default",
        ),
    ] = None,
    capacity: Annotated[
        bool,
        Option("--capacity", help="Find each policy's highest load with 90% attainment, and replay that."),
    ] = False,
    threshold_scale: Annotated[
        float,
        Option(
            help="Multiplies the threshold that a baseline takes from the objective.",
            callback=shared.within(0, 1e3),
        ),
    ] = 1.0,
    ledger_tokens: Annotated[
        str, Option(help="The default policy's ledger size; auto follows the pod.")
    ] = "auto",
    ledger_adapts: Annotated[
        bool, Option(help="Take --ledger-tokens as a starting size, and correct it.")
    ] = False,
    max_wait: Annotated[
        str,
        Option(help="The default policy sends a request on after this many seconds, room or not; or off."),
    ] = "off",
    url: Annotated[
        str | None, Option(help="Send the trace to this live router.", rich_help_panel="Live")
    ] = None,
    model: Annotated[
        str | None,
        Option(help="The model to ask for.", show_default="the first listed", rich_help_panel="Live"),
    ] = None,
    api_key: Annotated[
        str | None,
        Option(help="A bearer token.", envvar="PREFIX_ROUTER_REPLAY_API_KEY", rich_help_panel="Live"),
    ] = None,
    time_scale: Annotated[
        float,
        Option(
            help="The simulated pods' own --time-scale.",
            callback=shared.within(1e-4, 1e4),
            rich_help_panel="Live",
        ),
    ] = 1.0,
) -> None:
    """Play a trace through routers over simulated pods: how each does, and how wrong its ledger is."""
    from sim.replay.run import policies_named
    from sim.replay.summary import replay_and_summarise, summarise_at_capacity
    from sim.replay.workers import Workers
    from sim.report.replay import replay_blocks

    if url is not None and policy:
        raise UserError("--policy cannot go with --url: the live router has its own")
    if url is not None and (capacity or options.schedule):
        raise UserError("--capacity and --schedule need simulated pods, so they cannot go with --url")
    policies = policies_named(policy or ["default"])
    settings = Settings(
        ledger_tokens=ledger_tokens_of(ledger_tokens),
        ledger_adapts=ledger_adapts,
        max_wait=max_wait_of(max_wait),
    )
    trace, setup = options.prepare()
    setup, runs = replace(setup, threshold_scale=threshold_scale), []
    if url is not None:
        from sim.replay.live import LiveReplay

        runs.append(_run_live(LiveReplay(trace, setup, url, time_scale), model, api_key))
    else:
        summarise = summarise_at_capacity if capacity else replay_and_summarise
        with Workers(trace, options.processes) as workers:
            for run in workers.map(summarise, [(name, setup, settings) for name in policies]):
                runs.append(run)
                if len(policies) > 1:
                    shared.progress(f"{len(runs)}/{len(policies)} {run.figures.policy}")
    as_json = {"runs": [run.as_json() for run in runs]} if options.json else None
    shared.show(f"Replay of {trace.name}", replay_blocks(trace, runs), as_json, options.report)


def _run_live(live: "LiveReplay", model: str | None, api_key: str | None) -> "Summary":
    import uvloop

    summary = uvloop.run(live.run(model, api_key))
    for failure, count in live.failures.most_common(5):
        shared.progress(f"{count} requests failed: {failure}")
    if not live.saw_cached_tokens:
        shared.progress(
            "no reply gave cached tokens, so hits read 0; vLLM needs --enable-prompt-tokens-details"
        )
    return summary
