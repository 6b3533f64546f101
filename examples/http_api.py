"""Declare a queue, publish to it and get the message back over the HTTP API, with requests."""

import os

import requests

host = os.environ.get("BROKER_HOST", "127.0.0.1")


def call(method, path, **body):
    url = f"http://{host}:15672/api/{path}"
    response = requests.request(method, url, json=body, auth=("guest", "guest"), timeout=10)
    response.raise_for_status()
    return response


# %2F is the default vhost, whose name is "/".
call("PUT", "queues/%2F/reports", durable=True, arguments={"x-queue-type": "quorum"})
message = {"properties": {}, "payload": "weekly", "payload_encoding": "string"}
call("POST", "exchanges/%2F/amq.default/publish", routing_key="reports", **message)
taken = call(
    "POST", "queues/%2F/reports/get", count=1, ackmode="ack_requeue_false", encoding="auto"
)
print(taken.json()[0]["payload"])
