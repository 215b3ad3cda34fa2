"""The alert rules and the dashboard's queries, by the real promtool."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.queries import ALERTS, ALERTS_FILE, PANEL_QUERIES

pytestmark = pytest.mark.deployment

CASES = Path(__file__).with_name("alert_cases.yaml")


def test_every_alert_fires_when_it_should():
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", ALERTS_FILE], check=True)
    subprocess.run(["promtool", "test", "rules", CASES], check=True)
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == {rule["alert"] for rule in ALERTS}


def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"panel:{n}", "expr": re.sub(r"\$__\w+", "5m", query)} for n, query in enumerate(PANEL_QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)
