"""Send a job to a quorum queue over STOMP, and take it out again, with stomp.py."""

import os
import queue

import stomp

host = os.environ.get("BROKER_HOST", "127.0.0.1")

answers = queue.Queue()
listener = stomp.ConnectionListener()
listener.on_receipt = listener.on_message = listener.on_error = answers.put

connection = stomp.Connection12([(host, 61613)], vhost="/")
connection.set_listener("answers", listener)
connection.connect("guest", "guest", wait=True)

quorum = {"x-queue-type": "quorum"}
connection.send("/queue/jobs", "resize", headers=quorum, persistent="true", receipt="job-1")
print(answers.get(timeout=10).cmd)  # RECEIPT: a majority of the replicas has it on disk.

connection.subscribe("/queue/jobs", id="worker", ack="client-individual", headers=quorum)
message = answers.get(timeout=10)
print(message.body)
connection.ack(message.headers["ack"])
connection.disconnect(receipt="bye")
answers.get(timeout=10)
