apiVersion: v2
name: leveret
description: A Raft-replicated stand-in for RabbitMQ that never loses a confirmed message
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
