"""docs/metrics.md, the dashboard and the alerts name the metrics that the router exports."""

import re
from pathlib import Path

import pytest

from router.refusals import Outcome
from tests.harness import rig
from tests.kubeconfig import write_kubeconfig
from tests.valkey import free_port

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/metrics.md"
FILES = ROOT / "deploy/helm/files"


def names_in(text):
    return set(re.findall(r"prefix_router_\w+?(?=_bucket|\b)", text))


@pytest.fixture
async def exported(tmp_path):
    """The metrics of a router with every optional part on. Kubernetes and Redis need not answer."""
    nowhere = f"127.0.0.1:{free_port()}"
    kubeconfig = write_kubeconfig(tmp_path / "config", {"server": f"http://{nowhere}"}, {"token": "t"})
    parts = {"redis": f"redis://{nowhere}", "ext_proc_port": 0, "capture": tmp_path / "capture"}
    (config := tmp_path / "tenants.yaml").write_text("{}")
    async with rig(0, config_file=config, selector="app=vllm", kubeconfig=kubeconfig, **parts) as router:
        page = await (await router.http.get(router.admin_url + "/metrics")).text()
    return names_in("\n".join(re.findall("# TYPE .*", page)))


async def test_the_page_lists_exactly_the_metrics_exported(exported):
    assert names_in(PAGE.read_text()) == exported


async def test_the_dashboard_and_the_alerts_use_only_exported_metrics(exported):
    for name in ("dashboard.json", "alerts.yaml"):
        assert set() < names_in((FILES / name).read_text()) <= exported


def test_the_page_lists_every_outcome_and_alert():
    alerts = re.findall(r"alert: (\w+)", (FILES / "alerts.yaml").read_text())
    assert alerts and {*Outcome, *alerts} <= set(re.findall(r"`(\w+)`", PAGE.read_text()))
