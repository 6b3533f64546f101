"""The verbs that show AMQP 1.0's clients, and the one that declares a shovel for them."""

from contextlib import closing

from tests.optional import require_proton


def test_a_clients_session_and_links_are_listed(operator):
    require_proton()
    from proton.utils import BlockingConnection

    operator.declare("jobs")
    url, hostname = f"amqp://guest:guest@{operator.node.host}", f"vhost:{operator.vhost}"
    with closing(BlockingConnection(url, allow_insecure_mechs=True, virtual_host=hostname)) as peer:
        links = [peer.create_sender("/exchanges/amq.topic"), peer.create_receiver("/queues/jobs")]
        assert operator.json("list_amqp10_connections user") == [{"user": "guest"}]
        assert operator.json("list_sessions vhost") == [{"vhost": operator.vhost}]
        assert operator.json("list_links direction address link_name") == [
            {
                "direction": "incoming",
                "address": "/exchanges/amq.topic",
                "link_name": links[0].name,
            },
            {"direction": "outgoing", "address": "/queues/jobs", "link_name": links[1].name},
        ]


def test_rabbitmqadmins_form_declares_a_shovel_with_two_amqp_10_ends(operator):
    uri = f"amqp://guest:guest@{operator.node.host}"
    operator.ctl(
        f"shovels declare_amqp10 --name s --source-uri {uri} --destination-uri {uri} "
        "--source-address /queues/a --destination-address /queues/b"
    )
    value = operator.node.api("GET", f"parameters/shovel/{operator.vhost}/s")["value"]
    assert (value["src-protocol"], value["dest-address"]) == ("amqp10", "/queues/b")
