"""What the chart renders, judged by Helm and by the API server."""

import base64
import re
import shutil
import sys

import pytest
import yaml

from router.config import Config
from router.tenants.schema import read_roster
from scorer.cache.ledger import TOKENS_PER_COPY
from scorer.errors import UserError
from scorer.objectives import Objective
from tests.cluster.control_plane import CHART, ROOT, TOOLS, run

VLLM = {"selector": {"app": "vllm"}}
PICKER = {"enabled": True, "createPool": True}
ROUTE = {"enabled": True, "parentRefs": [{"name": "gateway", "namespace": "infra"}]}
SIDECAR = {"name": "sidecar", "image": "quay.io/team/sidecar:1"}
HAS_TIER = {"matchExpressions": [{"key": "tier", "operator": "Exists"}]}
DIGEST = "sha256:" + "ab" * 32
CONFIG = {
    "classes": {
        "interactive": {"priority": 10, "objective": {"ttft": 2, "token": 0.05}, "refuse_after": 30},
        "batch": {"background": True},
    },
    "tenants": {
        "shop": {"keys": [DIGEST], "class": "interactive", "weight": 2, "tokens_per_minute": 20_000_000},
        "no": {"keys": [], "may_ask_for": "batch"},
    },
    "others": {"class": "batch"},
}
SALTED = {"tenants": {"shop": {"cache_salt": "hunter2"}}}
PROXY = {
    "config": CONFIG,
    "tenantHeader": "X-Tenant",
    "selector": {"matchLabels": {"app": "vllm"}} | HAS_TIER,
    "pathPrefix": "/llm/",
    "service": {"port": 443},
    "tls": {"secretName": "router-tls"},
    "podTls": {"caConfigMap": "trust", "caKey": "bundle.pem", "serverName": "vllm.llm.svc"},
    "podWait": 600,
    "maxConnections": 1_000_000,
    "allowRoutes": ["POST /x", "GET /y"],
    "allowTransferParams": True,
    "ingress": {
        "enabled": True,
        "className": "nginx",
        "hosts": ["a.example", "*.b.example"],
        "tlsSecret": "edge",
    },
    "httpRoute": ROUTE | {"hostnames": ["*.b.example"], "annotations": {"public": True}},
    "extraContainers": [SIDECAR],
    "extraInitContainers": [{"name": "first", "image": "busybox", "restartPolicy": "Always"}],
    "global": {"imageRegistry": "mirror.example", "imagePullSecrets": ["mirror"], "parents": "own"},
}
EVERYTHING = VLLM | {
    "replicas": 2,
    "targetPorts": [8000, 8001],
    "picker": PICKER | {"tlsSecret": "picker-tls", "destinationRule": {"enabled": True}},
    "httpRoute": ROUTE,
    "pathPrefix": "/llm",
    "podTls": {"caSecret": "vllm-tls"},
    "capture": {"enabled": True},
    "probeApiKey": {"secretName": "vllm"},
    "podApiKey": {"secretName": "vllm"},
    "config": SALTED,
    "tracing": {"endpoint": "http://collector:4318"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "stack"}},
    "alerts": {"enabled": True},
    "dashboard": {"enabled": True},
    "networkPolicy": {"enabled": True},
    "service": {"type": "LoadBalancer", "annotations": {"internal": True}},
    "podLabels": {"team": 7},
    "podAnnotations": {"note": "a: b\n# c"},
    "nodeSelector": {"cpu": True},
    "tolerations": [{"operator": "Exists"}],
    "imagePullSecrets": [{"name": "registry"}],
    "priorityClassName": "high",
    "extraEnv": [{"name": "OTEL_SERVICE_NAME", "value": "edge"}],
    "extraArgs": ["--max-waiting", 100],
}


def template(values, *options, release="prefix-router", chart=CHART, check=True):
    command = (TOOLS / "helm", "template", release, chart, "-f-", *options)
    return run(*command, stdin=yaml.safe_dump(values), check=check)


def render(values, *options, **more):
    objects = filter(None, yaml.safe_load_all(template(values, *options, **more).stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_of(objects, name="prefix-router"):
    return objects["Deployment", name]["spec"]["template"]


def router_of(objects):
    return pod_of(objects)["spec"]["containers"][0]


def test_the_chart_passes_lint():
    assert "0 chart(s) failed" in run(TOOLS / "helm", "lint", "--strict", CHART, "--set=selector.a=b").stdout


@pytest.mark.parametrize(
    "values",
    [
        VLLM,
        EVERYTHING,
        PROXY,
        VLLM | {"ingress": {"enabled": True, "tlsSecret": "edge"}},
        {"simulator": {"enabled": True}},
        {"inferencePool": "p", "redis": {"url": "redis://r"}},
    ],
    ids=["least", "everything", "proxy", "any host", "simulator", "pool"],
)
async def test_the_api_server_accepts_it_with_no_warning(namespace, values):
    manifests = template(values, "-n", namespace.name, release="a" * 53).stdout
    options = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    done = await namespace.kubectl("apply", *options, "-f-", stdin=manifests)
    assert "deployment.apps/" in done.stdout


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "exactly one of selector"),
        (VLLM | {"inferencePool": "p"}, "exactly one of selector"),
        (VLLM | {"simulator": {"enabled": True}}, "exactly one of selector"),
        (VLLM | {"replica": 2}, "'replica'"),
        (VLLM | {"redis": {"bundled": {"enable": True}}}, "'enable'"),
        (VLLM | {"resources": {"limits": {"memroy": "1Gi"}}}, "memroy"),
        (VLLM | {"ledgerTokens": "lots"}, "ledgerTokens"),
        (VLLM | {"ledgerTokens": 0}, "ledgerTokens"),
        ({"selector": "app=vllm"}, "selector"),
        ({"selector": {"app": "vllm,tier!=x"}}, "selector"),
        (VLLM | {"picker": {"createPool": True}}, "picker.enabled"),
        (VLLM | {"redis": {"url": "redis://r", "secretName": "s"}}, "not both"),
        ({"selector": {"matchLabels": {}, "matchExpressions": []}}, "exactly one of selector"),
        ({"selector": {"app": "a", "matchLabels": {"app": "b"}}}, "not both"),
        ({"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, "values"),
        ({"selector": {"matchExpressions": [{"key": "a", "operator": "Exists", "values": [1]}]}}, "values"),
        ({"selector": {"matchExpressions": [{"key": "a", "operator": "In", "values": ["x),b"]}]}}, "values"),
        ({"selector": HAS_TIER, "picker": PICKER}, "exact labels only"),
        (VLLM | {"podNamespace": "a,b"}, "podNamespace"),
        (VLLM | {"podNamespace": ["default", "b"], "picker": PICKER}, "podNamespace"),
        ({"inferencePool": "p", "podNamespace": ["a", "b"], "picker": {"enabled": True}}, "one podNamespace"),
        (VLLM | {"podTls": {"caSecret": "a", "caConfigMap": "b"}}, "not both"),
        ({"simulator": {"enabled": True}, "podTls": {"enabled": True}}, "podTls"),
        (VLLM | {"pathPrefix": "llm"}, "pathPrefix"),
        (VLLM | {"allowRoutes": ["/x"]}, "allowRoutes"),
        (VLLM | {"httpRoute": {"enabled": True}}, "parentRefs"),
        (VLLM | {"httpRoute": ROUTE, "picker": {"enabled": True}}, "httpRoute needs inferencePool"),
        (VLLM | {"extraContainers": [{"name": "a"}]}, "image"),
        (VLLM | {"global": {"imageRegistry": "https://mirror.example"}}, "imageRegistry"),
        (VLLM | {"picker": PICKER | {"tls": False, "destinationRule": {"enabled": True}}}, "picker.tls"),
        (VLLM | {"maxWait": -1}, "maxWait"),
        (VLLM | {"maxWait": True}, "maxWait"),
        (VLLM | {"slo": {"ttft": "5s"}}, "ttft"),
        (VLLM | {"tenantHeader": "X-Tenant: a"}, "tenantHeader"),
        (VLLM | {"config": CONFIG, "configSecret": {"secretName": "mine"}}, "not both"),
        # Each of these would have no effect.
        (VLLM | {"picker": {"destinationRule": {"enabled": True}}}, "picker.enabled"),
        (VLLM | {"picker": PICKER, "ingress": {"enabled": True}}, "ingress"),
        (VLLM | {"picker": PICKER, "tls": {"secretName": "s"}}, "tls.secretName"),
        (VLLM | {"picker": PICKER, "service": {"port": 80}}, "service.port"),
        (VLLM | {"picker": PICKER, "pathPrefix": "/llm"}, "pathPrefix"),
        (VLLM | {"picker": {"enabled": True, "failureMode": "FailOpen"}}, "failureMode"),
        ({"inferencePool": "p", "targetPorts": [8001]}, "targetPorts"),
        (VLLM | {"extraEnv": [{"name": "PREFIX_ROUTER_MAX_WAIT", "value": "1"}]}, "--max-wait"),
        (VLLM | {"podLabels": {"app.kubernetes.io/name": "mine"}}, "podLabels"),
        (VLLM | {"serviceAccount": {"create": False, "name": "a", "annotations": {"a": "b"}}}, "annotations"),
        (VLLM | {"enabled": False}, "enabled=false"),
    ],
)
def test_a_mistake_is_refused_by_name(values, cause):
    done = template(values, check=False)
    assert done.returncode and cause in done.stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tenant": {}}, "'tenant'"),
        ({"classes": {"a b": {}}}, "a b"),
        ({"classes": {"a": {"priority": 0.5}}}, "priority"),
        ({"classes": {"a": {"background": True, "objective": {"ttft": 1}}}}, "classes.a.objective"),
        ({"classes": {f"c{number}": {} for number in range(64)}}, "64 classes"),
        ({"tenants": {"others": {}}}, "tenants.others"),
        ({"tenants": {"a": {"weight": "0.0"}}}, "weight"),
        ({"tenants": {"a": {"class": "gold"}}}, 'tenants.a names "gold"'),
        ({"others": {"may_ask_for": ["default", "gold"]}}, 'others names "gold"'),
        ({"tenants": {"a": {"keys": ["hunter2"]}}}, "tenants.a.keys takes digests"),
        ({"tenants": {"a": {"cache_salt": "hunter2/"}}}, "tenants.a.cache_salt"),
        ({"tenants": {"a": {"keys": [DIGEST]}, "b": {"keys": DIGEST}}}, "tenants.a has too"),
        ({"tenants": {"a": {"keys": [DIGEST]}, "b": {"weight": 2}}}, "tenants.b has no keys"),
    ],
)
def test_a_config_that_the_router_would_refuse_is_not_installed(config, cause):
    with pytest.raises(UserError):
        read_roster(yaml.safe_dump(config).encode(), Objective())
    done = template(VLLM | {"config": config}, check=False)
    assert done.returncode and cause in done.stderr and "hunter2" not in done.stderr


def test_the_router_reads_the_config_as_it_was_given():
    rendered = render(VLLM | {"config": CONFIG})["ConfigMap", "prefix-router-config"]["data"]["config.yaml"]
    given = yaml.safe_dump(CONFIG)
    assert read_roster(rendered.encode(), Objective()) == read_roster(given.encode(), Objective())


def test_salts_and_the_pods_key_are_only_in_secrets():
    objects = render(EVERYTHING)
    file = objects.pop(("Secret", "prefix-router-config"))["data"]["config.yaml"]
    assert yaml.safe_load(base64.b64decode(file)) == SALTED and "hunter2" not in str(objects)
    assert {"name": "config", "secret": {"secretName": "prefix-router-config"}} in pod_of(objects)["spec"][
        "volumes"
    ]
    key = {"secretKeyRef": {"name": "vllm", "key": "api-key"}}
    assert {"name": "PREFIX_ROUTER_POD_API_KEY", "valueFrom": key} in router_of(objects)["env"]

    own = render(VLLM | {"configSecret": {"secretName": "mine", "secretKey": "tenants"}})
    secret = {"secretName": "mine", "items": [{"key": "tenants", "path": "config.yaml"}]}
    assert {"name": "config", "secret": secret} in pod_of(own)["spec"]["volumes"]
    assert "--config=/config/config.yaml" in router_of(own)["args"]


def test_the_objective_defaults_to_the_routers_own_and_can_be_set():
    def objective(*options):
        given = dict(argument.partition("=")[::2] for argument in router_of(render(VLLM, *options))["args"])
        return Objective(*(float(given[f"--slo-{name}"]) for name in ("ttft", "ttft-per-1k", "token")))

    assert objective() == Objective()
    assert objective("--set=slo.ttft=2,slo.ttftPer1k=0,slo.token=0.02") == Objective(2, 0, 0.02)


@pytest.mark.parametrize(
    ("given", "flag", "allowed"),
    [
        ({}, "off", 3600),
        ({"maxWait": False}, "off", 3600),
        ({"maxWait": 45}, "45", 45),
        ({"maxWait": 0}, "0", 0),
    ],
)
def test_the_ingress_allows_for_the_longest_wait(given, flag, allowed):
    objects = render(VLLM | given | {"podWait": 7, "ingress": {"enabled": True}})
    assert f"--max-wait={flag}" in router_of(objects)["args"]
    timeout = objects["Ingress", "prefix-router"]["metadata"]["annotations"]["nginx.org/proxy-read-timeout"]
    assert timeout == f"{7 + allowed + Config().reply_timeout:g}s"


def test_an_upgrade_that_reuses_values_from_before_there_were_tenants_renders():
    absent = dict.fromkeys(("slo", "config", "configSecret", "tenantHeader", "podApiKey"))
    assert "--max-wait=45" in router_of(render(VLLM | absent | {"maxWait": 45}))["args"]


def test_numbers_are_rendered_in_full():
    values = {"selector": {"build": 20270102, "on": True}, "ledgerTokens": 17_600_000, "maxWait": 0.5}
    arguments = router_of(render(values))["args"]
    assert {"--ledger-tokens=17600000", "--selector=build=20270102,on=true", "--max-wait=0.5"} < set(
        arguments
    )
    assert "--ledger-tokens=1760000" in router_of(render(VLLM, "--set=ledgerTokens=1760000"))["args"]


def test_every_flag_is_one_that_serve_takes():
    arguments = [argument for values in (PROXY, EVERYTHING) for argument in router_of(render(values))["args"]]
    usage = run(sys.executable, "-m", "router", "serve", "--help", env={"COLUMNS": "200"}, cwd=ROOT).stdout
    known = set(re.findall(r"--[a-z0-9-]+", usage))
    assert {argument.partition("=")[0] for argument in arguments if argument.startswith("--")} <= known


def test_the_proxys_values_become_flags_and_mounts():
    objects = render(PROXY)
    router = router_of(objects)
    flags = {"--pod-tls", "--pod-server-name=vllm.llm.svc", "--pod-wait=600", "--max-connections=1000000"}
    flags |= {
        "--path-prefix=/llm",
        "--allow-route=POST /x",
        "--allow-route=GET /y",
        "--allow-transfer-params",
    }
    assert flags < set(router["args"])
    volumes = {volume["name"]: volume for volume in pod_of(objects)["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in router["volumeMounts"]}
    given = dict(argument.partition("=")[::2] for argument in router["args"])
    assert mounted[given["--tls-cert-dir"]]["secret"] == {"secretName": "router-tls"}
    folder, _, file = given["--pod-ca-file"].rpartition("/")
    assert mounted[folder]["configMap"] == {"name": "trust", "items": [{"key": "bundle.pem", "path": file}]}


def test_the_ingress_and_the_route_lead_to_the_client_port_and_suit_long_streams():
    mine = {"nginx.ingress.kubernetes.io/proxy-request-buffering": "on"}
    objects = render(PROXY | {"maxBodyMiB": 100, "ingress": PROXY["ingress"] | {"annotations": mine}})
    [port] = objects["Service", "prefix-router"]["spec"]["ports"]
    assert (port["port"], port["targetPort"], port["appProtocol"]) == (443, "http", "https")

    ingress = objects["Ingress", "prefix-router"]
    backend = {"service": {"name": "prefix-router", "port": {"number": 443}}}
    paths = [{"path": "/llm", "pathType": "Prefix", "backend": backend}]
    assert ingress["spec"]["rules"] == [
        {"host": h, "http": {"paths": paths}} for h in PROXY["ingress"]["hosts"]
    ]
    nginx = {
        name.partition("kubernetes.io/")[2]: value
        for name, value in ingress["metadata"]["annotations"].items()
    }
    assert int(nginx["proxy-read-timeout"]) > Config().reply_timeout + PROXY["podWait"]
    assert int(nginx["proxy-body-size"].removesuffix("m")) > 100
    assert [nginx[name] for name in ("proxy-buffering", "proxy-request-buffering", "backend-protocol")] == [
        "off",
        "on",
        "HTTPS",
    ]

    assert objects["HTTPRoute", "prefix-router"]["spec"]["rules"] == [
        {
            "matches": [{"path": {"type": "PathPrefix", "value": "/llm"}}],
            "timeouts": {"request": "0s"},
            "backendRefs": [{"name": "prefix-router", "port": 443}],
        }
    ]


def test_a_pickers_route_leads_to_its_pool_and_istio_dials_it_with_tls():
    objects = render(EVERYTHING)
    [rule] = objects["HTTPRoute", "prefix-router"]["spec"]["rules"]
    [backend] = rule["backendRefs"]
    assert backend["kind"] == "InferencePool"
    assert rule["filters"][0]["urlRewrite"]["path"] == {
        "type": "ReplacePrefixMatch",
        "replacePrefixMatch": "/",
    }
    assert objects["DestinationRule", "prefix-router"]["spec"] == {
        "host": objects["InferencePool", backend["name"]]["spec"]["endpointPickerRef"]["name"],
        "trafficPolicy": {"tls": {"mode": "SIMPLE", "insecureSkipVerify": True}},
    }


@pytest.mark.parametrize(
    "repository",
    ["team/router", "ghcr.io/team/router", "localhost:5000/team/router", "mirror.example/all/team/router"],
)
def test_a_parent_charts_registry_and_secrets_reach_every_pod(tmp_path, repository):
    shutil.copytree(CHART, tmp_path / "charts/prefix-router")
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: parent, version: 1.0.0}")
    own = {
        "image": {"repository": repository, "tag": "1"},
        "imagePullSecrets": [{"name": "a"}],
        "simulator": {"enabled": True},
        "redis": {"bundled": {"enabled": True, "image": "valkey/valkey:9"}},
        "extraContainers": [SIDECAR, {"name": "istio-proxy", "image": "auto"}],
        "extraInitContainers": [{"name": "first", "image": "busybox:1.37"}],
    }
    shared = {"imageRegistry": "mirror.example/all/", "imagePullSecrets": ["a", "b", {"name": "c"}]}
    objects = render({"prefix-router": own, "global": shared}, chart=tmp_path)
    pods = [pod_of(objects, name)["spec"] for kind, name in objects if kind == "Deployment"]
    images = {each["image"] for pod in pods for each in pod["containers"] + pod.get("initContainers", [])}
    names = ("team/router:1", "valkey/valkey:9", "team/sidecar:1", "busybox:1.37")
    assert images == {f"mirror.example/all/{name}" for name in names} | {"auto"}
    assert [pod["imagePullSecrets"] for pod in pods] == [[{"name": name} for name in "abc"]] * 3


def test_an_extra_container_keeps_its_own_security_context():
    mine = SIDECAR | {"securityContext": {"readOnlyRootFilesystem": False}, "args": ["a: b", "{{ c }}"]}
    assert pod_of(render(VLLM | {"extraContainers": [mine]}))["spec"]["containers"][1:] == [mine]


def test_the_grace_period_covers_the_drain():
    pod = pod_of(render(VLLM | {"drainDelay": 7.5, "shutdownTimeout": 3600}))
    assert 3607.5 < pod["spec"]["terminationGracePeriodSeconds"] < 3700


def test_memory_covers_the_ledgers_and_bodies_unless_it_is_given():
    sized = VLLM | {"ledgerTokens": 4_000_000, "sizing": {"engines": 100}, "maxBufferedMiB": 512}
    resources = router_of(render(sized))["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    process, streams, ledgers, bodies = 95, 5000 * 25 / 1024, 100 * 4e6 / TOKENS_PER_COPY / 1024, 512 + 7 * 64
    assert int(resources["limits"]["memory"].removesuffix("Mi")) > process + streams + ledgers + bodies
    given = router_of(render(sized | {"resources": {"limits": {"memory": "1Gi"}}}))["resources"]
    assert given == {"limits": {"memory": "1Gi"}, "requests": {"cpu": 1}}


@pytest.mark.parametrize(("values", "port"), [(VLLM, "http"), (EVERYTHING, "grpc-ext-proc")])
def test_the_admin_port_is_not_on_the_service_for_clients(values, port):
    objects = render(values)
    assert [each["targetPort"] for each in objects["Service", "prefix-router"]["spec"]["ports"]] == [port]
    assert objects["Service", "prefix-router-admin"]["spec"]["clusterIP"] == "None"


def test_a_network_policy_with_no_peers_admits_nobody():
    objects = render(VLLM | {"networkPolicy": {"enabled": True, "admin": []}})
    rules = objects["NetworkPolicy", "prefix-router"]["spec"]["ingress"]
    assert rules == [{"from": [{"podSelector": {}}], "ports": [{"port": 8080}]}]


@pytest.mark.parametrize(
    ("values", "bundled", "shared"),
    [
        ({}, False, False),
        ({"replicas": 2}, True, True),
        ({"redis": {"bundled": {"enabled": True}}}, True, True),
        ({"replicas": 2, "redis": {"bundled": {"enabled": False}}}, False, False),
        ({"replicas": 2, "redis": {"secretName": "mine"}}, False, True),
    ],
)
def test_replicas_get_a_redis_unless_told_otherwise(values, bundled, shared):
    objects = render(VLLM | values)
    assert (("Deployment", "prefix-router-redis") in objects) == bundled
    assert any(each["name"] == "PREFIX_ROUTER_REDIS" for each in router_of(objects)["env"]) == shared


def test_a_redis_url_is_kept_out_of_the_deployment():
    objects = render(VLLM | {"redis": {"url": "redis://:hunter2@r"}})
    assert "hunter2" not in str(pod_of(objects))
    assert base64.b64decode(objects["Secret", "prefix-router-redis"]["data"]["url"]) == b"redis://:hunter2@r"


def test_a_new_redis_password_restarts_both_sides():
    objects = render(VLLM | {"replicas": 2})
    router, redis = (pod_of(objects, name)["metadata"] for name in ("prefix-router", "prefix-router-redis"))
    assert router["annotations"]["checksum/redis"] == redis["annotations"]["checksum/password"]


async def test_the_generated_password_outlasts_upgrades(namespace):
    await namespace.install(**VLLM, replicas=2, redis={"bundled": {"memoryMiB": 256}})
    password = (await namespace.get("secret/prefix-router-redis"))["data"]
    await namespace.install("--reuse-values", replicas=3)
    assert (await namespace.get("secret/prefix-router-redis"))["data"] == password


async def test_the_service_account_may_only_list_and_watch_what_it_follows(namespace):
    async def permissions(where):
        account = f"--as=system:serviceaccount:{namespace.name}:prefix-router"
        table = await namespace.kubectl("auth", "can-i", "--list", account, "-n", where)
        return {" ".join(line.split()) for line in table.stdout.splitlines()}

    anyones = await permissions(namespace.name)
    await namespace.install(inferencePool="pool", replicas=0)
    assert await permissions(namespace.name) - anyones == {
        "pods [] [] [list watch]",
        "inferencepools.inference.networking.k8s.io [] [pool] [list watch]",
    }
    assert await permissions("default") == anyones
