import re

import pytest

from lowtide.admission.reasons import RUNNABLE
from lowtide.store import Store
from lowtide.web.metrics import Exporter
from tests.support import ROOT, wait_until
from tests.support.loopback import LoopbackServer
from tests.support.programs import DEPLOY, alertmanager, find, prometheus, run, shipped
from tests.support.scenes import SETTINGS, busy_morning

RULES = [rule for group in shipped("alerts.yml")["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}


def test_every_alert_has_a_runbook_entry_and_cases_for_both_outcomes():
    entries = re.findall(r"^### (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert sorted(entries) == sorted(ALERTS)
    tests = shipped("alerts.test.yml")["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", [])]
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
        assert {"exp_alerts" in case for case in cases if case["alertname"] == name} == {
            True,
            False,
        }


def test_the_rules_and_the_docs_speak_of_what_is_exported(store):
    exported = set(re.findall(r"^# TYPE (\w+)", Exporter(store).scrape().decode(), re.MULTILINE))
    queries = " ".join(rule["expr"] for rule in RULES)
    assert set(re.findall(r"(?<!:)lowtide_\w+", queries)) <= exported
    assert (
        set(re.findall(r"`(lowtide_\w+)`", (ROOT / "docs/monitoring.md").read_text())) == exported
    )
    for text in (queries, (ROOT / "grafana/build.py").read_text()):
        assert set(re.search(r"no_worker\|[\w|]+", text)[0].split("|")) == RUNNABLE


@pytest.mark.services
def test_promtool_passes_the_cases_the_configuration_and_the_metrics(fleet, store, tmp_path):
    promtool = find("promtool")
    run(promtool, "test", "rules", DEPLOY / "prometheus/alerts.test.yml")
    run(promtool, "check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml")
    busy_morning(fleet, tmp_path)
    run(promtool, "check", "metrics", input=Exporter(store).scrape().decode())


class Webhook(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.alerts = []

    def answer(self, method, path, headers, body):
        self.alerts += body["alerts"]
        return 200, {}

    def statuses(self):
        paused = [a for a in self.alerts if a["labels"]["alertname"] == "LowtidePausedTooLong"]
        return [(alert["labels"]["name"], alert["status"]) for alert in paused]


@pytest.mark.services
def test_a_pause_set_with_redis_cli_reaches_a_webhook_once_and_clears(serve, server, tmp_path):
    exporters = [serve(SETTINGS, Store.connect(server.url)) for _ in range(2)]
    redis_cli = [find("redis-cli", "valkey-cli"), "-s", server.socket]
    with (
        Webhook() as webhook,
        alertmanager(tmp_path, f"http://{webhook.address}/") as manager,
        prometheus(tmp_path, exporters, manager),
    ):
        run(*redis_cli, "SET", "lowtide:pause:provider:p", "outage")
        wait_until(webhook.statuses, "the alert")
        run(*redis_cli, "DEL", "lowtide:pause:provider:p")
        wait_until(lambda: webhook.statuses()[1:], "the alert to clear")
    assert webhook.statuses() == [("p", "firing"), ("p", "resolved")]
