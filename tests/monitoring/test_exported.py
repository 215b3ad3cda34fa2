"""The metrics port has what the dashboard, the alerts and the docs name."""

import re
import subprocess
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.image import ROOT
from tests.support.queries import ALERTS, PANEL_QUERIES
from tests.support.server import wait_for


@pytest.fixture
def page(server):
    wait_for(lambda: "draftline_kv_cache_blocks" in server.metrics())
    with urllib.request.urlopen(f"http://127.0.0.1:{server.metrics_port}/metrics") as response:
        return response.read().decode()


def test_every_metric_and_label_in_a_query_is_exported(page):
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    queries = "\n".join([*PANEL_QUERIES, *(rule["expr"] for rule in ALERTS)])
    selectors = re.findall(r"(draftline_\w+)(\{.*?\})?", queries)
    assert len(selectors) > len(ALERTS) + len(PANEL_QUERIES)
    for name, matchers in selectors:
        exported = [sample.labels for sample in samples if sample.name == name]
        assert exported, name
        for label, value in re.findall(r'(\w+)!?="(.*?)"', matchers):
            assert value in {labels.get(label) for labels in exported}, (name, label)


def test_the_docs_list_the_metrics_that_there_are(page):
    table = (ROOT / "docs" / "operations.md").read_text().partition("| Metric, after `draftline_`")[2].split("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert listed == set(re.findall(r"^# TYPE draftline_(\w+)", page, re.MULTILINE))
    assert "\nnv_inference_request_success{" in page


@pytest.mark.deployment
def test_promtool_finds_no_fault_in_ours(page):
    ours = "".join(line for line in page.splitlines(keepends=True) if re.match(r"(# \w+ )?draftline_", line))
    subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, check=True)


def test_the_gateways_answers_reach_the_engines_histograms(server, http):
    def counted():
        return server.metrics().get("draftline_time_per_token_seconds_count", 0)

    time.sleep(0.5)  # For earlier tests' answers.
    before = counted()
    assert http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}).is_success
    wait_for(lambda: counted() == before + 1, 30)
