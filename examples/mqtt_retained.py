"""Publish a retained reading over MQTT 5, and receive it as a later subscriber, with paho-mqtt."""

import os

from paho.mqtt import client, publish, subscribe

broker = {
    "hostname": os.environ.get("BROKER_HOST", "127.0.0.1"),
    "auth": {"username": "guest", "password": "guest"},
    "protocol": client.MQTTv5,
}

# At QoS 1 this returns after the PUBACK, when a majority of the replicas has the reading on disk.
publish.single("home/kitchen/temperature", "21.5", qos=1, retain=True, **broker)

reading = subscribe.simple("home/+/temperature", qos=1, **broker)
print(reading.topic, reading.payload.decode())
