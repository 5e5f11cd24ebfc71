"""The metrics, the dashboard and the alerts, judged by a real Prometheus."""

import asyncio
import contextlib
import json
import re
from pathlib import Path

import aiohttp
import pytest
import yaml

from tests.cluster.control_plane import CHART, PROMETHEUS, ROOT, daemon, run
from tests.cluster.release import PATIENCE, SIMULATOR, installed
from tests.valkey import free_port

PROMTOOL = PROMETHEUS / "promtool"
ALERT_TESTS = Path(__file__).with_name("alert_tests.yaml")
EVERY_PART = {
    "replicas": 2,
    "picker": {"enabled": True, "createPool": True, "tlsSecret": "picker-tls"},
    "capture": {"enabled": True},
    "config": {"classes": {"batch": {"background": True}}},
    "serviceMonitor": {"enabled": True},
    "alerts": {"enabled": True},
    "dashboard": {"enabled": True},
}


def alerts_in(rules):
    return {rule["alert"]: rule["expr"] for group in rules["groups"] for rule in group["rules"]}


def test_every_alert_fires_when_it_should_and_not_otherwise():
    assert "SUCCESS" in run(PROMTOOL, "test", "rules", ALERT_TESTS).stdout
    cases = [
        case for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for case in test["alert_rule_test"]
    ]
    fired = {case["alertname"] for case in cases if case["exp_alerts"]}
    assert fired == alerts_in(yaml.safe_load((CHART / "files/alerts.yaml").read_text())).keys()


def keda_triggers(namespace="llm"):
    example = (ROOT / "deploy/examples/keda.yaml").read_text().replace('"llm"', f'"{namespace}"')
    return {each["name"]: each["metadata"] for each in yaml.safe_load(example)["spec"]["triggers"]}


def keda_activity(namespace="llm"):
    """A query with a result if KEDA would want a pod, which is when any trigger is above its activation."""
    triggers = keda_triggers(namespace).values()
    return " or ".join(f"({each['query']}) > {each['activationThreshold']}" for each in triggers)


@pytest.mark.parametrize(
    ("in_flight", "outcome", "ended", "active"),
    [
        ("0+0x12", "ok", "9+0x12", False),
        ("0+0x12", "unknown_route", "0+1x12", False),
        ("0+0x12", "unauthorized", "0+1x12", False),
        ("0+0x11 1", "ok", "9+0x12", True),
        ("0+0x12", "no_pod", "0+0x11 1", True),
        ("0+0x12", "ok", "9+0x11 10", True),
    ],
    ids=["idle", "scanned", "no key", "one waits", "refused between scrapes", "served between scrapes"],
)
def test_keda_wants_a_pod_just_when_there_are_requests(tmp_path, in_flight, outcome, ended, active):
    labels = 'namespace="llm",job="prefix-router"'
    series = [
        {"series": f"prefix_router_requests_in_flight{{{labels}}}", "values": in_flight},
        {"series": f'prefix_router_requests_total{{{labels},outcome="{outcome}"}}', "values": ended},
    ]
    check = {"expr": f"count({keda_activity()})", "eval_time": "3m", "exp_samples": [{"value": 1}] * active}
    test = {"interval": "15s", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in run(PROMTOOL, "test", "rules", tmp_path / "test.yaml").stdout


@contextlib.asynccontextmanager
async def prometheus(release, rules, folder):
    """Scrapes as the Prometheus Operator would for the release's ServiceMonitor. Gives a way to query."""
    [monitor] = (await release.namespace.get("servicemonitor/prefix-router"))["spec"]["endpoints"]
    targets = [router.url(monitor["port"]).removeprefix("http://") for router in release.routers]
    labels = {"namespace": release.namespace.name, "endpoint": monitor["port"]}
    job = {
        "job_name": "prefix-router-admin",
        "scrape_interval": "1s",
        "static_configs": [{"targets": targets, "labels": labels}],
        "relabel_configs": json.loads(
            json.dumps(monitor["relabelings"]).replace("targetLabel", "target_label")
        ),
    }
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    (folder / "prometheus.yml").write_text(
        yaml.safe_dump({"scrape_configs": [job], "rule_files": ["rules.yaml"]})
    )
    address = f"127.0.0.1:{free_port()}"

    async def query(expression):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with release.http.post(
                f"http://{address}/api/v1/query", data={"query": expression}
            ) as reply:
                if reply.status != 503:
                    assert reply.ok, await reply.text()
                    return [
                        each for each in (await reply.json())["data"]["result"] if each["value"][1] != "NaN"
                    ]
        return []

    options = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    with daemon(folder, PROMETHEUS / "prometheus", *options):
        yield query


async def test_every_query_finds_data_in_a_release_with_every_part_on(namespace, image, tmp_path):
    await namespace.create_certificate("picker-tls", tmp_path)
    async with installed(namespace, image, tmp_path, **EVERY_PART) as release, release.traffic():
        rules = (await namespace.get("prometheusrule/prefix-router"))["spec"]
        [dashboard] = (await namespace.get("configmap/prefix-router-dashboard"))["data"].values()
        variables = {"$__rate_interval": "30s", "$namespace": namespace.name, "$job": "prefix-router"}
        for variable, value in variables.items():
            dashboard = dashboard.replace(variable, value)
        panels = json.loads(dashboard)["panels"]
        queries = {target["expr"] for panel in panels for target in panel.get("targets", ())}
        by_pod = [
            t["expr"] for p in panels for t in p.get("targets", ()) if t["legendFormat"] == "{{endpoint}}"
        ]
        queries.update(trigger["query"] for trigger in keda_triggers(namespace.name).values())
        alerts = alerts_in(rules).values()
        queries.update(selector for alert in alerts for selector in re.findall(r"prefix_\w+\{.*?\}", alert))

        async with prometheus(release, rules, tmp_path) as query:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    while queries := {each for each in queries if not await query(each)}:
                        await asyncio.sleep(1)
            assert not queries
            assert by_pod
            for expression in by_pod:
                assert {
                    each["metric"]["endpoint"] for each in await query(expression)
                } <= release.engines.keys()
            assert not await query(alerts_in(rules)["PrefixRouterNoReadyPods"])

        for router in release.routers:
            run(PROMTOOL, "check", "metrics", stdin=await release.page(router))
            assert (router.folder / "capture" / f"{router.name}.jsonl").exists()


async def test_a_request_to_an_empty_pool_wakes_the_autoscaler_and_is_answered(namespace, image, tmp_path):
    values = {"podWait": 2 * PATIENCE, "serviceMonitor": {"enabled": True}}
    async with installed(namespace, image, tmp_path, **values) as release:
        await namespace.kubectl("scale", SIMULATOR, "--replicas=0")
        await release.settle(engines=0)
        old = release.routers
        await namespace.kubectl("rollout", "restart", "deployment/prefix-router")
        await release.settle(engines=0, without=old)

        async with prometheus(release, {"groups": []}, tmp_path) as query, asyncio.timeout(2 * PATIENCE):
            while not await query(keda_triggers(namespace.name)["any-request"]["query"]):
                await asyncio.sleep(0.5)
            assert not await query(keda_activity(namespace.name))
            request = asyncio.create_task(release.ask("hello"))
            while not await query(keda_activity(namespace.name)):
                await asyncio.sleep(0.5)
            await release.wait_for("waiting_requests", lambda waiting: waiting == 1 or request.done())
            await namespace.kubectl("scale", SIMULATOR, "--replicas=1")
            await request
