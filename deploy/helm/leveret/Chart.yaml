apiVersion: v2
name: leveret
description: A Raft-replicated stand-in for RabbitMQ that never loses a confirmed message
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
