"""Send an invoice to a quorum queue over AMQP 1.0, and take it out again, with Qpid Proton."""

import os

import requests
from proton import Message
from proton.utils import BlockingConnection

host = os.environ.get("BROKER_HOST", "127.0.0.1")

# Proton has no call that declares a queue. RabbitMQ's own AMQP 1.0 clients have one.
requests.put(
    f"http://{host}:15672/api/queues/%2F/invoices",
    json={"durable": True, "arguments": {"x-queue-type": "quorum"}},
    auth=("guest", "guest"),
    timeout=10,
).raise_for_status()

connection = BlockingConnection(f"amqp://guest:guest@{host}", allow_insecure_mechs=True)
# This returns once the broker has accepted the message, which means the same as a confirm.
connection.create_sender("/queues/invoices").send(Message(body="invoice 7", durable=True))

receiver = connection.create_receiver("/queues/invoices")
print(receiver.receive(timeout=10).body)
receiver.accept()
connection.close()
