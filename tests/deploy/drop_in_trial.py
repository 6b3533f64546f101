"""Puts the image where RabbitMQ's was, on a Docker engine of its own.

It moves into a private network for good, so it is a program: python -m tests.deploy.drop_in_trial
"""

import os
import shutil
from contextlib import contextmanager
from functools import partial

import pika
import requests

from chaos.clusters import containers, image
from chaos.clusters.tools import run
from tests.deploy.compose_trial import BODIES, RECORD
from tests.paths import ROOT

HARDENED = {"read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges"]}


def try_the_sample_compose_file(root):
    project = shutil.copytree(ROOT / "tests/samples/rabbitmq", root / "bakery")
    file = project / "compose.yaml"
    file.write_text(file.read_text().replace("rabbitmq:4-management-alpine", image.IMAGE))
    compose = partial(containers.compose, root, f"--file={file}")
    in_broker = partial(compose, "exec", "-T", "broker")
    url = pika.URLParameters("amqp://baker:change-this-password@127.0.0.1/bakery")

    def up():
        compose("up", "--wait", "broker")
        in_broker("rabbitmqctl", "await_startup", "--timeout", "120")
        return in_broker("hostname")

    try:
        first_host = up()
        with pika.BlockingConnection(url) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for body in BODIES:
                channel.basic_publish("", "orders", body, RECORD, mandatory=True)
        compose("down")
        assert up() != first_host
        assert f"rabbit@{first_host}".strip() in in_broker("rabbitmq-diagnostics", "status")
        assert "leader" in in_broker("rabbitmq-queues", "quorum_status", "-p", "bakery", "orders")
        assert "[E*] rabbitmq_prometheus" in in_broker("rabbitmq-plugins", "list")
        with pika.BlockingConnection(url) as connection:
            channel = connection.channel()
            assert [channel.basic_get("orders")[2] for _ in BODIES] == BODIES
    finally:
        print(compose("logs", "--tail", "20"))
        compose("down", "--volumes")


@contextmanager
def running(engine, *command, **options):
    options["environment"] = {"LEVERET_WORKERS": "1"}
    container = engine.containers.run(image.IMAGE, [*command] or None, detach=True, **options)
    try:
        status, output = container.exec_run("rabbitmqctl await_startup --timeout 120")
        assert status == 0, (output, container.logs())
        yield container
        container.stop()
        assert container.wait()["StatusCode"] == 0, container.logs()
    finally:
        container.remove(force=True, v=True)


def get_as_guest(container, port, path):
    container.reload()
    host = container.attrs["NetworkSettings"]["Networks"]["bridge"]["IPAddress"]
    with requests.Session() as session:
        session.auth, session.trust_env = ("guest", "guest"), False
        return session.get(f"http://{host}:{port}/{path}", timeout=30)


def directory(path, owner, mode):
    path.mkdir(mode)
    os.chown(path, owner, owner)
    return path


def try_a_volume_that_rabbitmq_has_used(engine, root, owner):
    def rabbitmqs_files():
        return run("find", volume / "mnesia", "-printf", r"%p %u %m %s %C@\n")

    volume = directory(root / f"of-{owner}", owner, 0o700)
    (directory(volume / "mnesia", owner, 0o700) / "rabbit@old").write_text("messages")
    before = rabbitmqs_files()
    with running(engine, volumes=[f"{volume}:/var/lib/rabbitmq"]) as container:
        assert b"their messages are not read" in container.logs()
        assert get_as_guest(container, 15672, "api/whoami").ok
        assert b"NoNewPrivs:\t1" in container.exec_run("cat /proc/1/status").output
        assert container.exec_run("rabbitmqctl list_users", user="1234").exit_code != 0
        for user in ("1234", "1234:10001", str(owner)):
            for helper in (f"as-{owner}", f"mkdir-{owner}"):
                run_it = f"sh -c '/usr/local/libexec/leveret/{helper} --version'"
                assert b"Permission denied" in container.exec_run(run_it, user=user).output
    assert (volume / "leveret").stat().st_uid == owner and rabbitmqs_files() == before


def try_a_host_directory_that_root_owns(engine, root):
    volume = directory(root / "of-root", 0, 0o755)
    command = "sh", "-c", "rabbitmq-plugins enable rabbitmq_stream && exec rabbitmq-server"
    with running(engine, *command, volumes=[f"{volume}:/var/lib/rabbitmq/mnesia"]):
        assert (volume / "leveret/leveret.format").exists()


def try_leverets_own_volume_without_any_privilege(engine, root):
    volume = directory(root / "own", 10001, 0o755)
    with running(engine, volumes=[f"{volume}:/var/lib/leveret"], **HARDENED) as container:
        assert get_as_guest(container, 15672, "api/whoami").status_code == 401
        assert "rabbitmq_" in get_as_guest(container, 15692, "metrics").text
    assert (volume / "data/leveret.format").exists()


def main():
    with containers.engine_with_image() as (engine, root):
        try_the_sample_compose_file(root)
        for owner in (999, 100):
            try_a_volume_that_rabbitmq_has_used(engine, root, owner)
        try_a_host_directory_that_root_owns(engine, root)
        try_leverets_own_volume_without_any_privilege(engine, root)
    print("The image stood in for RabbitMQ's.")


if __name__ == "__main__":
    main()
