"""The manifests, and what the Helm chart renders, are valid and give each pod working settings."""

import os
import re
import shlex
import shutil
import subprocess
from base64 import b64decode

import pytest
import yaml
from kubernetes_validate import utils as schemas

from tests.deploy.test_files import DEPLOY, load, read, timeout_of
from tests.paths import DOCS

CHART = DEPLOY / "helm/leveret"
EVERYTHING = {
    "image": {"repository": "registry.example/leveret", "tag": "1", "pullSecrets": ["registry"]},
    "replicas": 7,
    "clusterDomain": "k8s.example",
    "secretName": "logins",
    "settings": {"memory_limit_bytes": 3 << 30, "hold_upgrade": True, "product_name": 'a: "b" #'},
    "rabbitmqConf": "heartbeat = 30\n",
    "tls": {"secretName": "certificate"},
    "storage": {"size": "1Ti", "className": "fast"},
    "service": {"type": "LoadBalancer", "annotations": {"example.com/internal": "true"}},
    "metrics": {"podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}},
    "placement": {
        "nodeSelector": {"disk": "ssd"},
        "tolerations": [{"key": "brokers", "operator": "Exists"}],
        "priorityClassName": "high",
    },
    "podAnnotations": {"team": "orders"},
    "podLabels": {"tier": "1"},
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
}
ONE_NODE = yaml.safe_load(
    re.search("```yaml(.*?)```", (DOCS / "kubernetes.md").read_text(), re.S)[1]
)


def helm(*arguments, values):
    if not shutil.which("helm") and not os.environ.get("CI"):
        pytest.skip("helm is not installed")
    text = yaml.safe_dump({"image": {"repository": "registry.example/leveret"}, **values})
    command = ["helm", *arguments, CHART, "--namespace", "shop", "--values", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def render(values, release="leveret"):
    result = helm("template", release, values=values)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def pod_of(objects):
    [stateful] = of_kind(objects, "StatefulSet")
    return stateful["spec"]["template"]["spec"]


def node_in(pod, name, config=None):
    """The settings of that pod's node, from its variables as Kubernetes would fill them in."""
    fields, found = {"metadata.name": name, "metadata.namespace": "shop"}, {}
    for each in pod["containers"][0]["env"]:
        if "value" in each:
            value = re.sub(r"\$\((\w+)\)", lambda match: found[match[1]], each["value"])
        else:
            value = fields.get(each["valueFrom"].get("fieldRef", {}).get("fieldPath"), "given")
        found[each["name"]] = value
    own = {key: value for key, value in found.items() if key.startswith("LEVERET_")}
    return load(own, config)


def validate(document):
    known = schemas.all_versions()
    for version in (known[0], known[-1]):
        schemas.validate(document, version, strict=True)


@pytest.fixture(params=["manifests", "defaults", "one node", "everything"])
def objects(request):
    if request.param == "manifests":
        return read("kubernetes/leveret.yaml")
    values = {"defaults": {}, "one node": ONE_NODE, "everything": EVERYTHING}[request.param]
    return render(values, release="orders")


def test_every_object_fits_the_schemas_of_kubernetes(objects):
    for each in objects:
        if each["kind"] != "PodMonitor":  # Its schema is the Prometheus operator's.
            validate(each)


def test_a_misspelt_field_would_not_fit():
    *_, stateful = read("kubernetes/leveret.yaml")
    stateful["spec"]["replica"] = 3
    with pytest.raises(schemas.ValidationError, match="replica"):
        validate(stateful)


def test_any_number_of_pods_find_the_founders_by_their_full_names(objects):
    [stateful], pod = of_kind(objects, "StatefulSet"), pod_of(objects)
    name, spec = stateful["metadata"]["name"], stateful["spec"]
    names = [f"{name}-{number}" for number in range(spec["replicas"] + 2)]
    nodes = [node_in(pod, each) for each in names]
    founders = {node.name: node.address for node in nodes[: min(3, spec["replicas"])]}
    for each, node in zip(names, nodes, strict=True):
        assert node.peers == founders
        assert node.address.host.startswith(f"{each}.{spec['serviceName']}.shop.svc.")
        assert node.stream_address(False).host == node.address.host
    [container] = pod["containers"]
    ports = {("::", each["containerPort"]) for each in container["ports"]}
    assert ports == set(node.listeners.values())
    assert node.data_dir.is_relative_to(container["volumeMounts"][0]["mountPath"])


def test_selectors_ports_and_volumes_refer_to_what_exists(objects):
    [stateful], pod = of_kind(objects, "StatefulSet"), pod_of(objects)
    [container], spec = pod["containers"], stateful["spec"]
    services = {each["metadata"]["name"]: each["spec"] for each in of_kind(objects, "Service")}
    assert services[spec["serviceName"]]["publishNotReadyAddresses"]
    for each in objects:
        if selector := each.get("spec", {}).get("selector"):
            wanted = selector.get("matchLabels", selector)
            assert wanted.items() <= spec["template"]["metadata"]["labels"].items()
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    for service in services.values():
        assert all(ports[each["targetPort"]] == each["port"] for each in service["ports"])
    for monitor in of_kind(objects, "PodMonitor"):
        assert {each["port"] for each in monitor["spec"]["podMetricsEndpoints"]} <= set(ports)
    volumes = ["data", *(each["name"] for each in pod.get("volumes", []))]
    assert [each["name"] for each in container["volumeMounts"]] == volumes


def test_a_pod_has_time_to_drain():
    pod = pod_of(read("kubernetes/leveret.yaml"))
    hook = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1]
    waits_s = sum(timeout_of(shlex.split(command)) for command in hook.split(";"))
    assert waits_s + 30 <= pod["terminationGracePeriodSeconds"]


def test_the_charts_default_pod_is_that_of_the_manifests():
    def comparable(objects):
        pod = pod_of(objects)
        pod["containers"][0].pop("imagePullPolicy", None)
        pod["containers"][0]["ports"].sort(key=lambda port: port["name"])
        return re.sub(r" *app.kubernetes.io/instance: leveret\n", "", yaml.safe_dump(pod))

    assert comparable(render({})) == comparable(read("kubernetes/leveret.yaml"))


def test_raising_replicas_restarts_no_pod():
    assert pod_of(render({"replicas": 9})) == pod_of(render({}))


def test_values_reach_the_node_as_they_were_written(tmp_path):
    objects = render(EVERYTHING)
    [secret] = of_kind(objects, "Secret")
    (tmp_path / "conf.d").mkdir()
    for name, encoded in secret["data"].items():
        (tmp_path / "conf.d" / name).write_bytes(b64decode(encoded))
    node = node_in(pod_of(objects), "leveret-6", tmp_path)
    assert node.amqp_terms.heartbeat_s == 30
    assert node.listeners == node_in(pod_of(objects), "leveret-6").listeners
    assert {key: getattr(node, key) for key in EVERYTHING["settings"]} == EVERYTHING["settings"]
    assert node.address.host.endswith(".svc.k8s.example")
    assert helm("lint", "--strict", values=EVERYTHING).returncode == 0


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {}}, "set image.repository"),
        ({"replica": 5}, "replica"),
        ({"settings": {"amqp_port": 1}}, "settings.amqp_port cannot be set"),
        ({"settings": {"cluster_secret": "x"}}, "settings.cluster_secret cannot be set"),
    ],
)
def test_wrong_values_are_refused_with_their_cause(values, cause):
    result = helm("template", "leveret", values=values)
    assert result.returncode and cause in result.stderr


def test_the_manual_lists_every_value():
    manual = (DOCS / "kubernetes.md").read_text()
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert [name for name in values if f"`{name}`" not in manual] == []
