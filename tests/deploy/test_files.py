"""The files in deploy/ give nodes settings that they accept, and run commands that exist."""

import re
import shutil
from collections import Counter

import click
import pytest
import yaml

from broker.cli.ctl import ctl
from broker.model.errors import FatalError
from broker.node import settings, sources
from chaos.clusters.processes import CHECKOUT

DEPLOY = CHECKOUT / "deploy"
IMAGE_ENVIRONMENT = dict(re.findall(r"(LEVERET_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))


def read(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def load(environment, config=None):
    assert set(environment) <= {settings.variable_of(key) for key in settings.OPTIONS}
    loaded = sources.load({}, IMAGE_ENVIRONMENT | environment, config)
    assert loaded.default_user != "guest" and loaded.default_pass != "guest"
    return loaded


def timeout_of(words):
    """Parses a command line of ctl, without running it."""
    assert words[:2] == ["leveret", "ctl"]
    parent = click.Context(ctl)
    ctl.get_command(parent, words[2]).make_context(words[2], words[3:], parent)
    return float(words[words.index("--timeout") + 1])


@pytest.mark.parametrize(("file", "zones"), [("three", [1, 1, 1]), ("seven", [3, 2, 2])])
def test_compose_nodes_know_each_other_and_share_no_disk_or_port(file, zones):
    common = read("compose/node.yaml")[0]["services"]["node"]
    services = read(f"compose/{file}-nodes.yaml")[0]["services"]
    nodes = [load(common["environment"] | each["environment"]) for each in services.values()]
    assert [node.name for node in nodes] == list(services)
    for node in nodes:
        assert [address.host for address in node.peers.values()] == list(node.peers) == [*services]
    assert list(Counter(node.zone for node in nodes).values()) == zones
    assert len({node.zone for node in nodes if node.role == "voter"}) == 3
    claims = [claim for each in services.values() for claim in each["ports"] + each["volumes"]]
    assert len(claims) == len(set(claims))
    check = common["healthcheck"]
    assert timeout_of(check["test"][1:]) < int(check["timeout"].removesuffix("s"))


def test_the_systemd_settings_need_only_a_secret_and_a_password(tmp_path):
    config = shutil.copy(DEPLOY / "systemd/leveret.toml", tmp_path / "leveret.toml")
    (tmp_path / "secret").write_text("long and random\n")
    with pytest.raises(FatalError, match="default_pass is not valid: it must not be empty"):
        sources.load({}, {}, config)
    config.write_text(config.read_text().replace('default_pass = ""', 'default_pass = "chosen"'))
    [state] = re.findall(r"StateDirectory=(.*)", (DEPLOY / "systemd/leveret.service").read_text())
    assert sources.load({}, {}, config).data_dir.is_relative_to(f"/var/lib/{state}")
