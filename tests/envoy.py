"""A real Envoy on loopback, set up as a gateway sets it up for an InferencePool."""

import asyncio
import contextlib
import json
from pathlib import Path

from tests.valkey import free_port, listening

PROGRAM = Path(__file__).parents[1] / ".cache/envoy/envoy/_bin/envoy"
DESTINATION = "x-gateway-destination-endpoint"


def typed(name, **fields):
    return {"@type": f"type.googleapis.com/envoy.extensions.{name}", **fields}


def _address(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def _static(name, ports):
    endpoints = [{"endpoint": {"address": _address(port)}} for port in ports]
    return {
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
    }


def by_header():
    """Dials whatever the destination header says."""
    return {
        "name": "pods",
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": {"use_http_header": True, "http_header_name": DESTINATION},
    }


def by_metadata(ports):
    """Takes the destination from metadata if it is one of these, and reports the pod that it used."""

    def policy(name, config):
        return {"policies": [{"typed_extension_config": {"name": name, "typed_config": config}}]}

    def source(key):
        return {"key": "envoy.lb", "path": [{"key": key}]}

    override = typed(
        "load_balancing_policies.override_host.v3.OverrideHost",
        override_host_sources=[{"metadata": source(DESTINATION)}],
        selected_host_key=source(f"{DESTINATION}-served"),
        fallback_policy=policy("round_robin", typed("load_balancing_policies.round_robin.v3.RoundRobin")),
    )
    return _static("pods", ports) | {"load_balancing_policy": policy("override_host", override)}


def _config(port, picker_port, pods, tls, body_mode, filters):
    roomy = {
        "thresholds": [dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), 40_000)]
    }
    options = typed(
        "upstreams.http.v3.HttpProtocolOptions", explicit_http_config={"http2_protocol_options": {}}
    )
    picker = _static("picker", [picker_port]) | {
        "typed_extension_protocol_options": {
            "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options
        }
    }
    if tls:
        context = typed("transport_sockets.tls.v3.UpstreamTlsContext")
        picker["transport_socket"] = {"name": "tls", "typed_config": context}
    ext_proc = typed(
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "picker"}},
        processing_mode={
            f"{side}_{part}_mode": body_mode if part == "body" else "SEND"
            for side in ("request", "response")
            for part in ("header", "body", "trailer")
        },
        metadata_options={
            "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]},
            "receiving_namespaces": {"untyped": ["envoy.lb"]},
        },
    )
    route = {"match": {"prefix": "/"}, "route": {"cluster": "pods", "timeout": "0s"}}
    rewritten = {"match": {"prefix": "/team/"}, "route": route["route"] | {"prefix_rewrite": "/"}}
    chain = [*filters, ext_proc, typed("filters.http.router.v3.Router")]
    manager = typed(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="gateway",
        route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [rewritten, route]}]},
        http_filters=[{"name": each["@type"], "typed_config": each} for each in chain],
    )
    listener = {
        "address": _address(port),
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }
    clusters = [cluster | {"circuit_breakers": roomy} for cluster in (picker, pods)]
    return {"static_resources": {"listeners": [listener], "clusters": clusters}}


@contextlib.asynccontextmanager
async def envoy(picker_port, pods=None, tls=True, body_mode="FULL_DUPLEX_STREAMED", filters=()):
    """Gives its URL. `pods` is the cluster, and `filters` run before the picker is asked."""
    port = free_port()
    config = _config(port, picker_port, pods or by_header(), tls, body_mode, filters)
    options = ("--concurrency", "1", "--disable-hot-restart", "--log-level", "error")
    process = await asyncio.create_subprocess_exec(PROGRAM, "--config-yaml", json.dumps(config), *options)
    try:
        await listening(port, process)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
