"""The dashboard and the alert rules in monitoring/, against a real engine's metrics and Prometheus' own tool."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from specdec import Engine

FOLDER = Path(__file__).parents[2] / "monitoring"
RULES = {rule["alert"]: rule for rule in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]}
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

# For each alert, its series. Each has a value that is well and one that is not; a counter's is its gain a minute.
CASES = {
    "SpecdecDown": {'up{job="specdec"}': (1, 0)},
    "SpecdecNoVerifier": {"specdec_verifiers{}": (1, 0)},
    "SpecdecServerErrors": {
        'specdec_requests_total{status="stop"}': (100, 100),
        'specdec_requests_total{status="InvalidRequestError"}': (50, 0),
        'specdec_requests_total{status="UnavailableError"}': (1, 5),
    },
    "SpecdecShedsRequests": {'specdec_requests_total{status="QueueFullError"}': (0, 1)},
    "SpecdecCacheFull": {"specdec_cache_use_ratio{}": (1, 1), "specdec_waiting_sequences{}": (0, 3)},
    "SpecdecSlowFirstToken": {
        'specdec_first_token_seconds_bucket{le="16.384"}': (10, 5),
        'specdec_first_token_seconds_bucket{le="65.536"}': (10, 10),
        'specdec_first_token_seconds_bucket{le="+Inf"}': (10, 10),
    },
    "SpecdecVerifiersLost": {"specdec_moved_sequences_total{}": (0, 1)},
    "SpecdecDraftsRejected": {
        'specdec_drafted_tokens_total{source="drafter", depth="1"}': (100, 100),
        'specdec_accepted_tokens_total{source="drafter", depth="1"}': (40, 2),
    },
}

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool comes with Prometheus")


def promtool(command, document, folder):
    (folder / "input.yaml").write_text(yaml.safe_dump(document))
    result = subprocess.run(["promtool", command, "rules", folder / "input.yaml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_metric_and_label_is_one_that_the_server_gives(verifier, drafter):
    with Engine(verifier, drafter) as engine:
        for speculation in "drafter", "auto":
            engine.generate("Hello", speculation=speculation, max_tokens=24, ignore_eos=True, temperature=0)
        families = list(text_string_to_metric_families(engine.metrics()))
    labels = {sample.name: {*sample.labels, "instance"} for family in families for sample in family.samples}
    for query in QUERIES + [rule["expr"] for rule in RULES.values()]:
        for name, selector in re.findall(r"(specdec_\w+)(\{.*?\})?", query):
            assert set(re.findall(r"(\w+)[=!]", selector)) <= labels[name]


@needs_promtool
def test_the_dashboards_queries_parse(tmp_path):
    rules = [
        {"record": f"panel{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)
    ]
    promtool("check", {"groups": [{"name": "dashboard", "rules": rules}]}, tmp_path)


@needs_promtool
@pytest.mark.parametrize("alert", RULES)
def test_an_alert_fires_for_its_trouble_alone(alert, tmp_path):
    tests = []
    for is_bad in False, True:
        series = []
        for name, values in CASES[alert].items():
            is_counter = "_total" in name or "_bucket" in name
            series.append(
                {"series": name, "values": f"0+{values[is_bad]}x90" if is_counter else f"{values[is_bad]}x90"}
            )
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if is_bad else []
        firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "80m"}
        tests.append(
            {"interval": "1m", "input_series": series, "promql_expr_test": [firing | {"exp_samples": expected}]}
        )
    promtool("test", {"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}, tmp_path)
