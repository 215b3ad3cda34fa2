"""The `[server]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from draftline.config.section import Location, Section

Port = Annotated[int, Field(ge=1, le=65535)]


class ServerSettings(Section):
    host: str = "127.0.0.1"
    """IPv4 address or host name that every port listens on."""
    grpc_port: Port = 8001
    """Triton's gRPC port."""
    http_port: Port = 8000
    """Triton's HTTP port."""
    metrics_port: Port = 8002
    """The Prometheus port, with Draftline's metrics and Triton's."""
    openai_port: Port | None = None
    """Port of the OpenAI gateway. Unset starts none."""
    health_port: Port | None = None
    """Port on which the launcher answers `GET /ready` and `GET /live`. Unset opens none."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug` adds the access log, with the reasons for refusals, which may quote a prompt."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object a line."""
    access_log: bool = False
    """Log each request with its id, route, outcome and time, but nothing of its content."""
    load_log_seconds: NonNegativeFloat = 10
    """Time between the lines of load and acceptance. 0 writes none."""

    tls_cert: Location | None = None
    """PEM certificate; with `tls_key`, it puts TLS on the gRPC and OpenAI ports."""
    tls_key: Location | None = None
    """PEM key of that certificate."""
    tls_client_ca: Location | None = None
    """PEM root that clients' certificates must be signed by. Unset asks clients for none."""

    exclude_input_in_output: bool = False
    """Leave the prompt out of the answers to requests that do not say."""
    accumulate_tokens: bool = False
    """Make each streamed `text_output` the whole text so far, for requests that do not say."""
    generation_defaults: bool = False
    """Give chat completions and completions the sampling defaults in the checkpoint's `generation_config.json`."""
    parse_reasoning: bool = False
    """Give every chat completion its reasoning apart from its content, also for requests that do not ask."""
    cors_origins: list[str] = []  # noqa: RUF012
    """Origins that browsers may call the gateway from; `*` is any."""

    image_url_hosts: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    """Hosts that image URLs may name: `host`, `host:port` or `*.domain`. Empty fetches nothing."""
    image_url_seconds: PositiveFloat = 10
    """Time for fetching all of a prompt's images."""
    image_url_redirects: NonNegativeInt = 3
    """Redirects followed for one image; each must stay on those hosts."""

    drain_seconds: NonNegativeFloat = 30
    """How long running requests may go on after SIGTERM."""
    hang_seconds: PositiveFloat = 300
    """The server restarts when a round takes longer than this, or one of its processes stays paused for as long."""
    min_shm_mib: NonNegativeInt = 512
    """Start-up stops if /dev/shm has less than this free."""
    cuda_pool_mib: NonNegativeInt = 512
    """GPU memory in which pixels and features pass between models. 0 passes them through the CPU."""
    model_repositories: list[Location] = []  # noqa: RUF012
    """More Triton model repositories to load, such as one that holds `vision.encoder_model`."""
    tritonserver: Location | None = None
    """The server binary. Unset takes an installed one, else the one in `nvidia-pytriton`."""
    triton_args: list[str] = []  # noqa: RUF012
    """More arguments for it."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if not self.host or ":" in self.host:  # Triton's metrics port cannot listen on IPv6.
            raise ValueError(f"host must be an IPv4 address or a host name, got {self.host!r}")
        ports = list(self.ports.values())
        if len(set(ports)) < len(ports):
            raise ValueError(f"each port must differ from the others, got {ports}")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both tls_cert and tls_key")
        return self

    @property
    def ports(self) -> dict[str, int]:
        """Those in use, by the names of their settings."""
        return {name: value for name, value in self if name.endswith("_port") and value}

    def address(self, port: int) -> str:
        """`host:port`, as a client on this machine writes it."""
        return f"{'127.0.0.1' if self.host == '0.0.0.0' else self.host}:{port}"
