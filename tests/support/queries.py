"""The PromQL that deploy/monitoring ships."""

import json

import yaml

from tests.support.image import ROOT

ALERTS_FILE = ROOT / "deploy" / "monitoring" / "alerts.yaml"
ALERTS = [rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]]
_DASHBOARD = json.loads(ALERTS_FILE.with_name("dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in _DASHBOARD["panels"] for target in panel["targets"]]
