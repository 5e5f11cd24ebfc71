"""Discovery against the real API server, with the permissions that the chart grants."""

import contextlib
import json

import pytest

from scorer.errors import UserError
from sim.pod import Pod
from tests.cluster.control_plane import Namespace
from tests.harness import INSTANT, router_for, until

POOL = "inferencepool/prefix-router"


async def create_pod(namespace, name, address, app):
    await namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    account = json.dumps({"spec": {"serviceAccountName": "prefix-router"}})
    await namespace.kubectl("run", name, "--image=vllm", f"--labels=app={app}", f"--overrides={account}")
    status = {
        "podIP": address,
        "podIPs": [{"ip": address}],
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    await patch(namespace, f"pod/{name}", {"status": status}, "--subresource=status")


async def patch(namespace, what, change, *options):
    await namespace.kubectl("patch", what, "--type=merge", "-p", json.dumps(change), *options)


@contextlib.asynccontextmanager
async def router_as_installed(namespace, folder, /, **config):
    kubeconfig = namespace.plane.write_kubeconfig(folder / "config", await namespace.token("prefix-router"))
    async with router_for([], kubeconfig=kubeconfig, **{"namespace": namespace.name} | config) as rig:
        yield rig


async def test_an_inference_pool_is_followed_through_its_changes(namespace, tmp_path):
    async with Pod(INSTANT, host="::1") as six, Pod(INSTANT, host="::1") as more, Pod(INSTANT, port=six.port):
        picker = {"enabled": True, "createPool": True}
        ports = [six.port, more.port]
        await namespace.install(selector={"app": "a"}, targetPorts=ports, picker=picker, replicas=0)
        await create_pod(namespace, "six", "::1", app="a")
        await create_pod(namespace, "four", "127.0.0.1", app="b")
        async with router_as_installed(namespace, tmp_path, inference_pool="prefix-router") as rig:

            def ready():
                return {pod.name: pod for pod in rig.service.core.pool.ready}

            await until(lambda: ready().keys() == {f"[::1]:{port}" for port in ports})
            assert (await rig.post("/v1/completions", prompt="hello")).status == 200

            kept = {f"[::1]:{six.port}": ready()[f"[::1]:{six.port}"]}
            await patch(namespace, POOL, {"spec": {"targetPorts": [{"number": six.port}]}})
            await until(lambda: ready() == kept)

            await patch(namespace, POOL, {"spec": {"selector": {"matchLabels": {"app": "b"}}}})
            await until(lambda: ready().keys() == {f"127.0.0.1:{six.port}"})

            await namespace.kubectl("label", "pod/four", "app=c", "--overwrite")
            await until(lambda: rig.service.unready() == "no running pod matches app=b")

            await namespace.kubectl("delete", POOL)
            await until(lambda: "prefix-router does not exist" in rig.service.unready())


async def test_a_missing_permission_is_named_and_granting_it_is_enough(namespace, plane, tmp_path):
    models = Namespace(plane)
    await namespace.install(selector={"app": "a"}, replicas=0)
    async with router_as_installed(namespace, tmp_path, selector="app=a", namespace=models.name) as rig:
        await until(
            lambda: f"cannot list pods in namespace {models.name}: permission" in rig.service.unready()
        )
        await namespace.install(selector={"app": "a"}, replicas=0, podNamespace=models.name)
        await until(lambda: rig.service.unready() == "no running pod matches app=a", 60)


async def test_a_malformed_selector_stops_the_router(namespace, tmp_path):
    await namespace.install(selector={"app": "a"}, replicas=0)
    with pytest.raises(UserError, match="--selector is not valid"):
        async with router_as_installed(namespace, tmp_path, selector="app: vllm"):
            pass
