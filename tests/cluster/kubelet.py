"""Stands in for a node. Each pod in a namespace becomes a process on a loopback address of its own.

It follows the pod's spec for the command, arguments, environment, volumes, service account, readiness probe,
preStop hook and grace period. Service names and mount paths are rewritten in place of DNS and mounts.
"""

import asyncio
import base64
import contextlib
import itertools
import random
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import grpc

from tests import valkey

_MOUNT_SERVICE_ACCOUNT = """
from kubernetes.aio.config import incluster_config
incluster_config.SERVICE_TOKEN_FILENAME = "token"
incluster_config.SERVICE_CERT_FILENAME = "ca.crt"
"""
_SERVING = b"\x08\x01"


@dataclass(eq=False)
class Pod:
    manifest: dict
    address: str
    folder: Path
    process: asyncio.subprocess.Process | None = None
    restarts: int = 0
    ready: bool = False
    deleted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self):
        return self.manifest["metadata"]["name"]

    @property
    def component(self):
        return self.manifest["metadata"]["labels"]["app.kubernetes.io/component"]

    @property
    def container(self):
        return self.manifest["spec"]["containers"][0]

    def port(self, port):
        return next(
            (each["containerPort"] for each in self.container["ports"] if each.get("name") == port), port
        )

    def url(self, port):
        return f"http://{self.address}:{self.port(port)}"


class Kubelet:
    def __init__(self, namespace, image, folder):
        self.pods = {}
        self.gone = []
        self._namespace, self._image, self._folder = namespace, image, folder
        self._addresses = map(
            f"127.{random.randrange(100, 250)}.{random.randrange(250)}.{{}}".format, itertools.count(2)
        )

    def serving(self, component):
        """The pods that a Service would send connections to."""
        return [
            p for p in self.pods.values() if p.component == component and p.ready and not p.deleted.is_set()
        ]

    @contextlib.asynccontextmanager
    async def running(self):
        self._trust = ssl.create_default_context(cafile=self._namespace.plane.authority)
        try:
            async with aiohttp.ClientSession() as self._http, asyncio.TaskGroup() as self._group:
                self._tasks = [self._group.create_task(self._sync())]
                yield self
                for task in self._tasks:
                    task.cancel()
        finally:
            # pytest shows this if the test fails.
            for log in self._folder.glob("*/log"):
                print(f"--- {log.parent.name}\n{log.read_text()[-3000:]}")

    async def _api(self, method, path, body=None):
        """Keeps trying while the API server is away."""
        plane = self._namespace.plane
        url = f"{plane.url}/api/v1/namespaces/{self._namespace.name}/{path}"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = plane.headers | {"Content-Type": kind}
        async with asyncio.timeout(150):
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with self._http.request(
                        method, url, json=body, headers=headers, ssl=self._trust
                    ) as reply:
                        if reply.status < 429:
                            assert reply.ok or method == "DELETE", await reply.text()
                            return await reply.json()
                await asyncio.sleep(0.2)

    async def _sync(self):
        seen = set()
        while True:
            for manifest in (await self._api("GET", "pods"))["items"]:
                name = manifest["metadata"]["name"]
                if name not in seen:
                    seen.add(name)
                    self.pods[name] = Pod(manifest, next(self._addresses), self._folder / name)
                    self._tasks.append(self._group.create_task(self._run(self.pods[name])))
                if "deletionTimestamp" in manifest["metadata"] and name in self.pods:
                    self.pods[name].deleted.set()
            await asyncio.sleep(0.2)

    async def _run(self, pod):
        # Only a pod on a node is deleted gracefully.
        binding = {"metadata": {"name": pod.name}, "target": {"name": "stand-in"}}
        await self._api("POST", f"pods/{pod.name}/binding", binding)
        command, environment = await self._prepare(pod)
        try:
            await self._start(pod, command, environment)
            while not pod.deleted.is_set():
                if pod.process.returncode is not None:
                    pod.restarts += 1
                    await self._start(pod, command, environment)
                elif (ready := await self._probe(pod)) != pod.ready:
                    await self._report(pod, ready)
                await self._mount(pod)
                await asyncio.sleep(0.3)
            if hook := pod.container.get("lifecycle", {}).get("preStop"):
                await (await asyncio.create_subprocess_exec(*hook["exec"]["command"])).wait()
            pod.process.terminate()
            await asyncio.wait_for(pod.process.wait(), pod.manifest["spec"]["terminationGracePeriodSeconds"])
            await self._api("DELETE", f"pods/{pod.name}", {"gracePeriodSeconds": 0})
            self.gone.append(self.pods.pop(pod.name))
        finally:
            if pod.process and pod.process.returncode is None:
                pod.process.kill()
                await pod.process.wait()

    async def _start(self, pod, command, environment):
        await self._report(pod, ready=False)
        with open(pod.folder / "log", "a") as log:
            pod.process = await asyncio.create_subprocess_exec(
                *command, env=environment, cwd=pod.folder, stdout=log, stderr=log
            )

    async def _report(self, pod, ready):
        container = {"name": pod.container["name"], "ready": ready, "restartCount": pod.restarts}
        status = {
            "phase": "Running",
            "podIP": pod.address,
            "podIPs": [{"ip": pod.address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [container | {"image": pod.container["image"], "imageID": ""}],
        }
        await self._api("PATCH", f"pods/{pod.name}/status", {"status": status})
        pod.ready = ready

    async def _probe(self, pod):
        try:
            match pod.container["readinessProbe"]:
                case {"httpGet": {"path": path, "port": port}}:
                    async with self._http.get(pod.url(port) + path) as reply:
                        return reply.ok
                case {"tcpSocket": {"port": port}}:
                    (await asyncio.open_connection(pod.address, pod.port(port)))[1].close()
                    return True
                case {"grpc": {"port": port, "service": service}}:
                    async with grpc.aio.insecure_channel(f"{pod.address}:{port}") as channel:
                        check = channel.unary_unary("/grpc.health.v1.Health/Check")
                        return await check(bytes([10, len(service)]) + service.encode()) == _SERVING
        except (OSError, aiohttp.ClientError, grpc.RpcError):
            return False

    async def _prepare(self, pod):
        pod.folder.mkdir()
        spec, container = pod.manifest["spec"], pod.container
        assert not spec["enableServiceLinks"], "PREFIX_ROUTER_PORT would be set to tcp://..."
        environment = dict(self._image.environment)
        rewrites = await self._mount(pod)

        def expand(text):
            text = re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], text)
            for old, new in rewrites.items():
                text = text.replace(old, new)
            return text

        for variable in container["env"]:
            match variable:
                case {"value": value}:
                    if service := re.search(r"@([\w-]+):", value):
                        rewrites[service[0]] = f"@{await self._resolve(service[1])}:"
                    value = expand(value)
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = {"status.podIP": pod.address, "metadata.name": pod.name}[path]
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = (await self._secret(name))[key]
            environment[variable["name"]] = value
        if spec["automountServiceAccountToken"]:
            environment |= await self._mount_service_account(pod)
        command = (
            [valkey.PROGRAM] if container.get("command") == ["valkey-server"] else self._image.entrypoint
        )
        return [*command, *map(expand, container["args"])], environment

    async def _mount(self, pod):
        """Called again, it brings the files up to date, each in one step."""
        volumes = {volume["name"]: volume for volume in pod.manifest["spec"].get("volumes", ())}
        rewrites = {}
        for mount in pod.container.get("volumeMounts", ()):
            (folder := pod.folder / mount["name"]).mkdir(exist_ok=True)
            rewrites[f"={mount['mountPath']}"] = f"={folder.name}"
            assert "subPath" not in mount, "such a file is never updated"
            match volumes[mount["name"]]:
                case {"secret": {"secretName": name}}:
                    files = await self._secret(name)
                case {"configMap": {"name": name}}:
                    files = (await self._api("GET", f"configmaps/{name}"))["data"]
                case _:
                    files = {}
            for name, text in files.items():
                (folder / "..new").write_text(text)
                (folder / "..new").replace(folder / name)
        return rewrites

    async def _mount_service_account(self, pod):
        plane = self._namespace.plane
        files = {
            "token": await self._namespace.token(pod.manifest["spec"]["serviceAccountName"]),
            "ca.crt": plane.authority.read_text(),
            "namespace": self._namespace.name,
            "sitecustomize.py": _MOUNT_SERVICE_ACCOUNT,
        }
        for name, text in files.items():
            (pod.folder / name).write_text(text)
        address = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(plane.port)}
        return address | {"PYTHONPATH": str(pod.folder)}

    async def _secret(self, name):
        data = (await self._api("GET", f"secrets/{name}"))["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    async def _resolve(self, service):
        selector = (await self._api("GET", f"services/{service}"))["spec"]["selector"].items()
        while True:
            for pod in self.pods.values():
                if selector <= pod.manifest["metadata"]["labels"].items():
                    return pod.address
            await asyncio.sleep(0.1)
