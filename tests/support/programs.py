"""Prometheus and Alertmanager on loopback, with the configuration that deploy/ ships."""

import shutil
import subprocess
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import httpx
import yaml

from tests.support import ROOT, free_port, wait_until
from tests.support.scenes import TOKENS

DEPLOY = ROOT / "deploy"


def find(*names):
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, f"{names[0]} is not on the PATH; .ci/run lists the packages to install"
    return program


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def shipped(name):
    return yaml.safe_load((DEPLOY / "prometheus" / name).read_text())


@contextmanager
def alertmanager(folder, webhook_url):
    config = shipped("alertmanager.yml")
    config["route"] |= {"group_wait": "0s", "group_interval": "1s"}
    config["receivers"][0]["webhook_configs"] = [{"url": webhook_url}]
    (file := folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
    program = find("prometheus-alertmanager", "alertmanager")
    options = [f"--storage.path={folder / 'alerts'}", "--cluster.listen-address="]
    with _serving(program, f"--config.file={file}", *options) as client:
        yield client


@contextmanager
def prometheus(folder, exporters, alertmanager=None):
    """Only the addresses and the waiting times differ from what is shipped."""
    rules = shipped("alerts.yml")
    for rule in (rule for group in rules["groups"] for rule in group["rules"] if "for" in rule):
        rule["for"] = "1s"
    (folder / "alerts.yml").write_text(yaml.safe_dump(rules))

    config = shipped("prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = _targets(web.url for web in exporters)
    (token := folder / "token").write_text(exporters[0]._tokens.made or TOKENS["ana"])
    config["scrape_configs"][0]["authorization"]["credentials_file"] = str(token)
    receivers = [str(alertmanager.base_url)] if alertmanager else []
    config["alerting"]["alertmanagers"][0]["static_configs"] = _targets(receivers)
    (file := folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    options = [f"--storage.tsdb.path={folder / 'series'}", "--rules.alert.resend-delay=1s"]
    with _serving(find("prometheus"), f"--config.file={file}", *options) as client:
        yield client


def _targets(urls):
    return [{"targets": [urlsplit(url).netloc]} for url in urls]


@contextmanager
def _serving(*command):
    address = f"127.0.0.1:{free_port()}"
    process = subprocess.Popen([*command, f"--web.listen-address={address}"])

    def is_ready():
        assert process.poll() is None, f"{command[0]} exited"
        with suppress(httpx.TransportError):
            return client.get("/-/ready").is_success

    try:
        with httpx.Client(base_url=f"http://{address}", timeout=30) as client:
            wait_until(is_ready, f"{command[0]} to start")
            yield client
    finally:
        process.kill()
        process.wait()
