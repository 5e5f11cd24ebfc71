from dataclasses import dataclass, field
from pathlib import Path

from scorer.settings import Settings

MIB = 1 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """Everything that `serve` can be told. The command line documents each field."""

    endpoints: tuple[str, ...] = ()
    selector: str | None = None
    inference_pool: str | None = None
    namespace: str | None = None
    """One, or several with commas between."""
    target_ports: tuple[int, ...] = ()
    kubeconfig: Path | None = None
    pod_tls: bool = False
    pod_ca_file: Path | None = None
    pod_server_name: str | None = None
    pod_wait: float = 10.0
    host: str = "127.0.0.1"
    port: int = 8080
    admin_port: int = 9090
    tls_cert_dir: Path | None = None
    path_prefix: str = ""
    allowed_routes: tuple[tuple[str, str], ...] = ()
    allow_transfer_params: bool = False
    scheduler: Settings = field(default_factory=Settings)
    config_file: Path | None = None
    tenant_header: str | None = None
    pod_api_key: str | None = field(default=None, repr=False)
    probe_api_key: str | None = field(default=None, repr=False)
    probe_interval: float = 1.0
    connect_timeout: float = 3.0
    client_timeout: float = 75.0
    idle_timeout: float = 300.0
    reply_timeout: float = 3600.0
    keep_alive_interval: float = 0.0
    drain_delay: float = 5.0
    shutdown_timeout: float = 600.0
    max_body_bytes: int = 64 * MIB
    max_buffered_bytes: int = 1024 * MIB
    max_connections: int = 16_384
    redis: str | None = field(default=None, repr=False)
    pool_name: str | None = None
    ext_proc_port: int | None = None
    ext_proc_health_port: int | None = None
    ext_proc_tls: bool = True
    ext_proc_cert_dir: Path | None = None
    capture: Path | None = None
    capture_max_bytes: int = 1024 * MIB
    debug_headers: bool = False
    log_requests: bool = False
