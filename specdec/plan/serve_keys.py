"""The keys of a Serve config. Serve ignores most unknown ones, so a misspelt setting would silently keep its default.

They are listed here since this package never imports Ray. A test compares them with Ray's schema.
"""

from difflib import get_close_matches
from typing import Any

from specdec.errors import ConfigError

# For each key: the keys of its mapping; those of each mapping in its list, in a list; or None if it is not looked into.
Keys = dict[str, Any]


def _keys(plain: str, **nested: Keys | list[Keys]) -> Keys:
    return dict.fromkeys(plain.split()) | nested


_LOGGING = _keys("encoding log_level logs_dir enable_access_log additional_log_standard_attrs")
_POLICY = _keys("policy_function policy_kwargs")
_RUNTIME_ENV = _keys(
    "conda container env_vars excludes image_uri java_jars nsight pip preload_modules py_executable py_modules "
    "rocprof_sys uv worker_process_setup_hook working_dir "
    "_inject_current_ray _nsight _ray_commit _ray_release _rocprof_sys",
    config=_keys("eager_install log_files setup_timeout_seconds"),
)
_DEPLOYMENT = _keys(
    "name num_replicas max_ongoing_requests max_queued_requests user_config graceful_shutdown_wait_loop_s "
    "graceful_shutdown_timeout_s health_check_period_s health_check_timeout_s placement_group_bundles "
    "placement_group_strategy placement_group_bundle_label_selector max_replicas_per_node rolling_update_percentage "
    "max_surge_percent",
    autoscaling_config=_keys(
        "min_replicas initial_replicas max_replicas target_ongoing_requests metrics_interval_s look_back_period_s "
        "smoothing_factor upscale_smoothing_factor downscale_smoothing_factor upscaling_factor downscaling_factor "
        "downscale_delay_s downscale_to_zero_delay_s upscale_delay_s aggregation_function",
        policy=_POLICY,
    ),
    backpressure_config=_keys("status_code retry_after_s"),
    deployment_actors=[_keys("name actor_class init_args init_kwargs actor_options")],
    gang_scheduling_config=_keys("gang_size gang_placement_strategy runtime_failure_policy"),
    logging_config=_LOGGING,
    ray_actor_options=_keys(
        "num_cpus num_gpus memory resources accelerator_type label_selector fallback_strategy", runtime_env=_RUNTIME_ENV
    ),
    request_router_config=_keys(
        "request_router_class request_router_kwargs request_routing_stats_period_s request_routing_stats_timeout_s "
        "initial_backoff_s backoff_multiplier max_backoff_s"
    ),
)
_APPLICATION = _keys(
    "name route_prefix import_path host port args external_scaler_enabled",
    autoscaling_policy=_POLICY,
    deployments=[_DEPLOYMENT],
    logging_config=_LOGGING,
    runtime_env=_RUNTIME_ENV,
)
SERVE_KEYS = _keys(
    "proxy_location target_capacity config_id",
    applications=[_APPLICATION],
    controller_options=_keys("", runtime_env=_RUNTIME_ENV),
    grpc_options=_keys("port grpc_servicer_functions request_timeout_s enable_reflection"),
    http_options=_keys(
        "host port root_path request_timeout_s keep_alive_timeout_s "
        "ssl_keyfile ssl_certfile ssl_keyfile_password ssl_ca_certs"
    ),
    logging_config=_LOGGING,
    tracing_config=_keys("enabled exporter_import_path sampling_ratio"),
)


def check_keys(document: Any) -> None:
    if isinstance(document, dict):  # anything else lacks `applications`, which makes a better message
        _check_mapping(document, SERVE_KEYS, prefix="")


def _check_mapping(mapping: Any, known: Keys, prefix: str) -> None:
    if not isinstance(mapping, dict):
        raise ConfigError(f"{prefix.removesuffix('.')}: expected a mapping")
    for key, value in mapping.items():
        place = f"{prefix}{key}"
        if key not in known:
            raise ConfigError(f"{place}: unknown key; {_hint(str(key), known)}")
        inner = known[key]
        if inner is None or value is None:
            continue
        if isinstance(inner, dict):
            _check_mapping(value, inner, f"{place}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                _check_mapping(item, inner[0], f"{place}.{index}.")
        else:
            raise ConfigError(f"{place}: expected a list")


def _hint(key: str, known: Keys) -> str:
    similar = get_close_matches(key, known, n=1)
    return f"did you mean {similar[0]}?" if similar else f"Serve knows {', '.join(sorted(known))}"
