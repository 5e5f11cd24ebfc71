import os
from dataclasses import replace

import pytest

from bench.insight.logs import Writer, body, write_log
from sim.pod import Pod
from tests.browser import CHROMIUM, browse
from tests.command import command
from tests.harness import INSTANT, rig, words

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("REQUIRE_BROWSER"), reason="`make test-browser` installs Chromium"
)
MARKUP = "<img src=x onerror=alert(1)>"


async def test_the_status_page_follows_the_router(tmp_path):
    pods = [Pod(INSTANT), Pod(replace(INSTANT, blocks=9000))]
    async with rig(pods) as router, browse(router.admin_url, tmp_path) as tab:
        await tab.shows("#state", "2 of 2 pods ready")
        await tab.shows("#decisions", "No request has ended yet")
        assert f"127.0.0.1:{pods[1].port}" in await tab.shows("#findings", "unequal caches")

        for _ in range(4):
            reply = await router.post("/v1/completions", prompt=words(1000, "private"))
        request_id, pod = reply.headers["X-Request-Id"], reply.headers["X-Prefix-Router-Pod"]
        await tab.shows("#decisions", request_id)
        await tab.shows("#figures", "74.4%")
        await tab.shows("#tenants", "default\tothers\t4\t100.0%\t100.0%\t0\t0\t0\t0")
        await tab.shows("#breakdown", "served from cache\t74.4%\t2,976")
        await tab.shows("#pods", f"{pod}\tready\t4")
        await tab.shows("#advice", "Nothing needs changing")

        await tab.value("document.querySelector('#decisions a').click()")
        await tab.shows("#explained .chosen", pod)
        assert words(3, "private") not in await tab.value("document.documentElement.outerHTML")
        assert tab.errors == []
        assert all(url.startswith((router.admin_url, "data:")) for url in tab.requested)

        await tab.value(f"location.hash = '{MARKUP}'")
        await tab.shows("#explained", MARKUP)
        assert await tab.value("document.images.length") == 0
        await tab.call(
            "Network.emulateNetworkConditions",
            offline=True,
            latency=0,
            downloadThroughput=0,
            uploadThroughput=0,
        )
        await tab.shows("#state", "does not answer")


async def test_the_analysis_report_draws_its_plots_and_shows_prompts_as_text(tmp_path):
    writer = Writer(0)
    opening, rules = writer.text(50), writer.text(300)
    log = write_log(
        tmp_path / "log.jsonl", (body(f"{opening} {writer.uuid()}{MARKUP}{rules}", []) for _ in range(30))
    )
    report = tmp_path / "report.html"
    assert command("analyze", log, "--report", report).status == 0
    async with browse(report.as_uri(), tmp_path / "profile") as tab:
        text = await tab.shows("body", "What the prompts would cost")
        decoded = "Promise.all([...document.images].map(image => image.decode())).then(all => all.length)"
        assert (await tab.call("Runtime.evaluate", expression=decoded, awaitPromise=True))["result"][
            "value"
        ] == 2
        assert "messages[0].content" in text
        assert MARKUP[:10] in text
        assert tab.errors == []
        assert all(url.startswith((report.as_uri(), "data:")) for url in tab.requested)
