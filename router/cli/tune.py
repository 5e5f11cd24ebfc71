from typing import Annotated

from typer import Option

from router.cli import simulation as shared


def tune(
    traces: shared.Traces,
    sizing: Annotated[
        bool, Option(help="Also find how many pods, with how much cache, meet the SLO.")
    ] = True,
    speed: shared.Speed = 1.0,
    concurrency: shared.Concurrency = None,
    max_turns: shared.MaxTurns = None,
    max_think: shared.MaxThink = 60.0,
    context_limit: shared.ContextLimit = 131_072,
    unstreamed_share: shared.UnstreamedShare = 0.0,
    bypass_share: shared.BypassShare = 0.0,
    slo_ttft: shared.SloTtft = 5.0,
    slo_token: shared.SloToken = 0.1,
    seed: shared.Seed = 0,
    pods: shared.Pods = 8,
    profile: shared.Profile = "8b-h100",
    cache_tokens: shared.CacheTokens = None,
    offload_tokens: shared.OffloadTokens = None,
    block_size: shared.BlockSize = None,
    pod_speeds: shared.PodSpeeds = "1",
    advertised_ratio: shared.AdvertisedRatio = 1.0,
    feedback: shared.Feedback = "counts",
    report: shared.Report = None,
    json: shared.Json = False,
    processes: shared.Processes = None,
) -> None:
    """Recommend a ledger size for this traffic, and the pods and cache that it needs."""
    given = dict(locals())
    from sim.replay.sizing import CACHE_RATIOS, fewest_pods
    from sim.replay.tuning import tune_ledger
    from sim.replay.workers import Workers
    from sim.report.tuning import helm_value, tuning_blocks

    trace, setup = shared.prepare(given)
    pools = []
    with Workers(trace, processes) as workers:
        tuning = tune_ledger(workers, setup, shared.progress)
        caches = [int(setup.profile.cache_tokens * ratio) for ratio in CACHE_RATIOS if sizing]
        for pool in workers.map(fewest_pods, [(setup, cache) for cache in caches]):
            pools.append(pool)
            shared.progress(f"caches of {pool.cache_tokens} tokens: {pool.pods or 'too many'} pods")
    as_json = {
        "recommended_ledger_tokens": tuning.recommended.ledger_tokens,
        "memory_bytes": tuning.recommended.memory_bytes,
        "helm_value": helm_value(tuning),
        "conclusive": tuning.conclusive,
        "sweep": tuning.sweep,
        "auto": tuning.automatic,
        "sizing": pools,
    }
    shared.show(
        f"Tuning for {trace.name}",
        tuning_blocks(trace, setup, tuning, pools),
        as_json if json else None,
        report,
    )
