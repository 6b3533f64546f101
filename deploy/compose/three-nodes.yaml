# Three nodes, each standing for a zone.
# It needs the image and a .env file beside it: see docs/deployment.md.
name: leveret

x-peers: &peers n1=n1:25672,n2=n2:25672,n3=n3:25672
x-node: &node {file: node.yaml, service: node}

services:
  n1:
    extends: *node
    environment:
      LEVERET_NAME: n1
      LEVERET_ZONE: a
      LEVERET_PEERS: *peers
      LEVERET_STREAM_ADVERTISED_PORT: "5552"
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:5552:5552", "127.0.0.1:15672:15672"]
    volumes: ["n1:/var/lib/leveret"]
  n2:
    extends: *node
    environment:
      LEVERET_NAME: n2
      LEVERET_ZONE: b
      LEVERET_PEERS: *peers
      LEVERET_STREAM_ADVERTISED_PORT: "5553"
    ports: ["127.0.0.1:5673:5672", "127.0.0.1:5553:5552", "127.0.0.1:15673:15672"]
    volumes: ["n2:/var/lib/leveret"]
  n3:
    extends: *node
    environment:
      LEVERET_NAME: n3
      LEVERET_ZONE: c
      LEVERET_PEERS: *peers
      LEVERET_STREAM_ADVERTISED_PORT: "5554"
    ports: ["127.0.0.1:5674:5672", "127.0.0.1:5554:5552", "127.0.0.1:15674:15672"]
    volumes: ["n3:/var/lib/leveret"]

volumes:
  n1:
  n2:
  n3:
