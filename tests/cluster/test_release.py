"""The installed chart under steady traffic, while the cluster changes under it."""

import asyncio
import signal
import ssl
import time
from hashlib import sha256

from tests.cluster.control_plane import run
from tests.cluster.release import PATIENCE, SIMULATOR, installed
from tests.harness import until


async def test_no_request_fails_and_ledgers_are_kept_while_pods_change(namespace, image, tmp_path):
    async with installed(namespace, image, tmp_path) as release, release.traffic():
        [router] = release.routers

        planted = await release.plant()
        await namespace.kubectl("scale", SIMULATOR, "--replicas=4")
        await release.settle(engines=4)
        assert await release.remembered(planted) == planted.keys()

        planted = await release.plant()
        await namespace.kubectl("scale", SIMULATOR, "--replicas=3")
        await release.settle(engines=3)
        assert await release.remembered(planted) == planted.keys() & release.engines.keys()

        old = list(release.engines.values())
        await namespace.kubectl("rollout", "restart", SIMULATOR)
        await release.settle(engines=3, without=old)
        await release.flow()

        # A stream that has begun cannot outlive its engine, so the crash meets whole replies only.
        planted = await release.plant()
        release.may_stream = False
        await until(lambda: not release.open_streams)
        crashed = release.engines[endpoint := min(planted)]
        crashed.process.kill()
        release.may_stream = True
        await until(lambda: crashed.restarts and not crashed.ready, seconds=PATIENCE)
        await release.settle(engines=3)
        assert await release.remembered(planted) == planted.keys() - {endpoint}

        planted = await release.plant()
        namespace.plane.api_server.kill()
        try:
            await release.flow()
        finally:
            await asyncio.to_thread(namespace.plane.start_api_server)
        back_at = time.monotonic()
        await release.wait_for("discovery_errors_total", lambda errors: errors > 0)
        await release.wait_for("discovery_age_seconds", lambda age: age < time.monotonic() - back_at)
        leaver = release.engines[endpoint := min(planted)]
        await namespace.kubectl("delete", "pod", leaver.name, "--wait=false")
        await release.settle(engines=3, without=[leaver])
        assert await release.remembered(planted) == planted.keys() - {endpoint}

        assert release.routers == [router] and not router.restarts


async def test_a_frozen_api_server_is_given_up_and_found_again(namespace, image, tmp_path):
    async with installed(namespace, image, tmp_path) as release, release.traffic():
        [router] = release.routers
        planted = await release.plant()

        namespace.plane.api_server.send_signal(signal.SIGSTOP)
        try:
            await release.wait_for("discovery_errors_total", lambda errors: errors > 0)
            await release.wait_for("discovery_age_seconds", lambda age: age > 10)
            for path in ("/healthz", "/readyz"):
                assert (await release.http.get(router.url("admin") + path)).status == 200
        finally:
            namespace.plane.api_server.send_signal(signal.SIGCONT)
        await release.wait_for("discovery_age_seconds", lambda age: age < 5)
        assert await release.remembered(planted) == planted.keys()


async def test_upgrading_two_replicas_keeps_the_ledgers(namespace, image, tmp_path):
    async with installed(namespace, image, tmp_path, replicas=2) as release, release.traffic():
        planted = await release.plant()
        old, redis = release.routers, release.kubelet.serving("redis")
        await release.upgrade(replicas=2, maxWait=30)
        await release.settle(engines=2, routers=2, without=old)
        assert await release.remembered(planted) == planted.keys()
        assert release.kubelet.serving("redis") == redis
        assert [(pod.restarts, pod.process.returncode) for pod in old] == [(0, 0), (0, 0)]


async def test_a_changed_config_is_taken_up_with_no_restart(namespace, image, tmp_path):
    def config(*keys):
        digests = ["sha256:" + sha256(key.encode()).hexdigest() for key in keys]
        return {"classes": {"gold": {"priority": 1}}, "tenants": {"shop": {"keys": digests, "class": "gold"}}}

    async def status_with(key):
        body, headers = {"model": "m", "prompt": "hello", "max_tokens": 1}, {"Authorization": f"Bearer {key}"}
        async with release.http.post(
            router.url("http") + "/v1/completions", json=body, headers=headers
        ) as reply:
            return reply.status

    async with installed(namespace, image, tmp_path, config=config("old")) as release:
        [router], before = release.routers, await namespace.get("deployment/prefix-router")
        assert (await status_with("old"), await status_with("new")) == (200, 401)
        await release.upgrade(config=config("new"))
        await release.wait_for("config_reloads_total", lambda reloads: reloads == 1)
        assert (await status_with("old"), await status_with("new")) == (401, 200)
        assert (await namespace.get("deployment/prefix-router"))["spec"] == before["spec"]
        assert release.routers == [router] and not router.restarts
        assert 'class="gold",result="met",tenant="shop"' in await release.page(router)


async def test_clients_are_served_over_tls_under_the_prefix(namespace, image, tmp_path):
    trust = ssl.create_default_context(cafile=await namespace.create_certificate("router-tls", tmp_path))
    values = {"tls": {"secretName": "router-tls"}, "pathPrefix": "/llm", "allowRoutes": ["GET /metrics"]}
    async with installed(namespace, image, tmp_path, **values) as release:
        [router] = release.routers
        url = router.url("http").replace("http:", "https:") + "/llm"
        tls = {"ssl": trust, "server_hostname": "router"}
        body = {"model": "m", "prompt": "hello", "max_tokens": 1}
        async with release.http.post(url + "/v1/completions", json=body, **tls) as reply:
            assert reply.status == 200
        async with release.http.get(url + "/metrics", **tls) as reply:
            page = await reply.text()
        assert "vllm:" in page and "prefix_router_" not in page


def test_the_image_is_not_root_and_has_no_plotting_stack_or_installer(image):
    assert int(image.user.partition(":")[0]) > 0
    packages = {path.name for path in image.venv.glob("lib/*/site-packages/*")}
    assert "router" in packages and not packages & {"matplotlib", "PIL", "pip", "pytest"}
    assert "--selector" in run(*image.entrypoint, "serve", "--help", env=image.environment, cwd="/").stdout
