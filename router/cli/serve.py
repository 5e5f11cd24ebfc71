"""The flags of `serve`. Each has a variable, and takes its default from the setting of the same name."""

import math
import re
from dataclasses import asdict, astuple, fields
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, Final

from typer import Option

from router.cli.endpoints import pod_urls
from router.config import MIB, Config
from scorer.errors import UserError
from scorer.objectives import Objective
from scorer.settings import POLICIES, Settings, ledger_tokens_of, max_wait_of

# A type, and the least and most that it may be.
_TEXT, _TEXTS, _SWITCH, _PATH = (str,), (list[str],), (bool,), (Path,)
_PORT, _COUNT, _WAIT, _TIMEOUT = (int, 0, 65535), (int, 1), (float, 0), (float, 0.01)
_FLAGS_OF_OBJECTIVE: Final = ("slo_ttft", "slo_ttft_per_1k", "slo_token")
_FLAGS: Final[dict[str, dict[str, tuple[tuple[Any, ...], str]]]] = {
    "Pods": {
        "endpoint": (_TEXTS, "A pod's URL. Repeat it, or separate URLs with commas."),
        "selector": (_TEXT, "Find pods by this label selector."),
        "inference_pool": (_TEXT, "Find pods by this InferencePool."),
        "namespace": (_TEXTS, "The pods' namespace, if not the router's own. Repeatable."),
        "target_port": ((list[int], 1, 65535), "The selected pods' port, if not 8000. Repeatable."),
        "kubeconfig": (_PATH, "A kubeconfig to use in place of the usual one."),
        "probe_api_key": (_TEXT, "The pods' API key, for the router's own probes only."),
        "probe_interval": (_TIMEOUT, "Seconds between scrapes of a pod."),
        "pod_tls": (_SWITCH, "Use https for pods that Kubernetes lists."),
        "pod_ca_file": (_PATH, "Trust this CA for pods. It implies --pod-tls."),
        "pod_server_name": (_TEXT, "The name in pods' certificates, if not their address."),
    },
    "Listening": {
        "host": (_TEXT, "The address to listen on."),
        "port": (_PORT, "The port for clients."),
        "admin_port": (_PORT, "The port for metrics, probes and status."),
        "tls_cert_dir": (_PATH, "Serve clients over TLS, with tls.crt and tls.key from here."),
        "path_prefix": (_TEXT, "Also serve under this path, such as /llm."),
        "allow_route": (_TEXTS, "Also forward this, as 'POST /x' or 'GET /y/*'. Repeatable."),
        "allow_transfer_params": (_SWITCH, "Let clients name hosts for pods to exchange cache with."),
    },
    "Routing": {
        "policy": (_TEXT, f"One of {', '.join(POLICIES)}."),
        "ledger_tokens": (_TEXT, "Each ledger's size in tokens; auto follows the pod."),
        "ledger_adapts": (_SWITCH, "Take --ledger-tokens as a starting size, and correct it."),
        "max_wait": (_TEXT, "Send a request on after this many seconds in the router, room or not; or off."),
    },
    "Objectives and tenants": {
        "slo_ttft": (_WAIT, "The objective: seconds to the first token."),
        "slo_ttft_per_1k": (_WAIT, "Seconds added to that for each 1,000 prompt tokens."),
        "slo_token": (_WAIT, "The objective: mean seconds a later token."),
        "config": (_PATH, "A YAML file of classes and tenants, which is reloaded when it changes."),
        "tenant_header": (_TEXT, "A header that names the tenant. Only a proxy of yours may set it."),
        "pod_api_key": (_TEXT, "The pods' API key, sent in place of a tenant's checked key."),
    },
    "Limits": {
        "max_waiting": (_COUNT, "The most requests that may wait."),
        "max_body_mib": (_COUNT, "The largest request body."),
        "max_buffered_mib": (_COUNT, "All requests and unread replies held at once."),
        "max_connections": (_COUNT, "The most connections from clients."),
    },
    "Timeouts": {
        "pod_wait": (_WAIT, "Seconds that a request waits while no pod can serve it."),
        "connect_timeout": (_TIMEOUT, "Seconds to connect to a pod."),
        "client_timeout": (_TIMEOUT, "Seconds for a client to send its next request."),
        "idle_timeout": (_TIMEOUT, "Seconds that a stream may be silent."),
        "reply_timeout": (_TIMEOUT, "Seconds for a reply that is not streamed."),
        "keep_alive_interval": (_WAIT, "Seconds between comments to a waiting stream; 0 for none."),
        "drain_delay": (_WAIT, "Seconds of taking new requests after SIGTERM."),
        "shutdown_timeout": (_WAIT, "Seconds for open requests to end after that."),
    },
    "Replicas": {
        "redis": (_TEXT, "Share ledgers and load with other replicas through this URL."),
        "pool_name": (_TEXT, "Replicas with the same name share; by default, those with the same pods."),
    },
    "Gateway": {
        "ext_proc_port": (_PORT, "Serve Envoy's ext_proc here, as an endpoint picker."),
        "ext_proc_health_port": (_PORT, "Also serve gRPC health here, without TLS."),
        "ext_proc_plaintext": (_SWITCH, "Serve ext_proc without TLS."),
        "ext_proc_cert_dir": (_PATH, "A folder with tls.crt and tls.key; self-signed if not given."),
    },
    "Insight": {
        "capture": (_PATH, "Write traffic to this file as a trace with no text in it."),
        "capture_max_mib": (_COUNT, "Stop capturing when the file is this large."),
        "log_requests": (_SWITCH, "Log a line for each request."),
        "debug_headers": (_SWITCH, "Tell clients their pod and predicted hit. Trusted clients only."),
    },
}
_DEFAULTS: dict[str, Any] = asdict(Config()) | asdict(Settings())
_DEFAULTS |= {"ledger_tokens": "auto", "max_wait": "off", "ext_proc_plaintext": False}
_DEFAULTS |= zip(_FLAGS_OF_OBJECTIVE, astuple(Objective()), strict=True)
_DEFAULTS |= {
    name.replace("_bytes", "_mib"): size // MIB for name, size in _DEFAULTS.items() if "_bytes" in name
}


def serve(**flags: Any) -> None:
    """Route requests to a pool of vLLM pods."""
    import uvloop

    from router import service
    from router.logs import logging_to_stderr
    from router.request import routes

    endpoints, pod_tls = pod_urls(flags["endpoint"] or []), bool(flags["pod_tls"] or flags["pod_ca_file"])
    if sum(map(bool, (endpoints, flags["selector"], flags["inference_pool"]))) != 1:
        raise UserError(
            "say where the pods are, with exactly one of --endpoint, --selector and --inference-pool"
        )
    if endpoints and flags["target_port"]:
        raise UserError("--target-port goes with --selector: give each --endpoint its own port")
    if (pod_tls or flags["pod_server_name"]) and endpoints and "https:" not in {url[:6] for url in endpoints}:
        raise UserError("the --pod flags for TLS need an --endpoint that starts with https://")
    if flags["ext_proc_port"] is None and any(
        flags[name] is not _DEFAULTS[name] for name in _FLAGS["Gateway"]
    ):
        raise UserError("the other --ext-proc flags need --ext-proc-port")
    if flags["max_body_mib"] > flags["max_buffered_mib"]:
        raise UserError("--max-body-mib cannot be more than --max-buffered-mib")
    flags |= {name.replace("_mib", "_bytes"): size * MIB for name, size in flags.items() if "_mib" in name}
    flags |= {
        "endpoints": endpoints,
        "namespace": ",".join(flags["namespace"] or ()) or None,
        "target_ports": tuple(flags["target_port"] or ()),
        "config_file": flags["config"],
        "tenant_header": _matching(flags, "tenant_header", r"[\w-]+", "a header's name, such as X-Tenant"),
        "pod_api_key": _matching(flags, "pod_api_key", r"[ -~]+", "one line of ASCII"),
        "probe_api_key": (flags["probe_api_key"] or flags["pod_api_key"] or "").strip() or None,
        "pod_tls": pod_tls,
        "path_prefix": routes.path_prefix(flags["path_prefix"]),
        "allowed_routes": routes.allowed_routes(flags["allow_route"] or ()),
        "ledger_tokens": ledger_tokens_of(flags["ledger_tokens"]),
        "max_wait": max_wait_of(flags["max_wait"]),
        "objective": _objective(flags),
        "max_waiting_bytes": flags["max_buffered_bytes"] // 2,
        "ext_proc_tls": not flags["ext_proc_plaintext"],
    }
    flags["scheduler"] = Settings(
        **{each.name: flags[each.name] for each in fields(Settings) if each.name in flags}
    )
    with logging_to_stderr():
        uvloop.run(service.serve(Config(**{each.name: flags[each.name] for each in fields(Config)})))


def _matching(flags: dict[str, Any], name: str, pattern: str, expected: str) -> str | None:
    text = (flags[name] or "").strip()
    if text and not re.fullmatch(pattern, text, re.ASCII):
        raise UserError(f"--{name.replace('_', '-')} takes {expected}")
    return text or None


def _objective(flags: dict[str, Any]) -> Objective:
    for name in _FLAGS_OF_OBJECTIVE:
        if not math.isfinite(flags[name]):
            raise UserError(f"--{name.replace('_', '-')} takes a number of seconds, not {flags[name]}")
    return Objective(*(flags[name] for name in _FLAGS_OF_OBJECTIVE))


def _parameter(panel: str, name: str, kind: tuple[Any, ...], description: str) -> Parameter:
    limits = dict(zip(("min", "max"), kind[1:], strict=False))
    flag, variable = "--" + name.replace("_", "-"), "PREFIX_ROUTER_" + name.upper()
    option = Option(flag, help=description, envvar=variable, rich_help_panel=panel, **limits)
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name), annotation=Annotated[kind[0], option]
    )


# Typer finds a command's flags in its signature.
vars(serve)["__signature__"] = Signature(
    [_parameter(panel, name, *flag) for panel, flags in _FLAGS.items() for name, flag in flags.items()]
)
