# Seven nodes in three zones. n6 and n7 hold only non-voting replicas, until one is promoted.
# It needs the image and a .env file beside it: see docs/deployment.md.
name: leveret-seven

x-peers: &peers >-
  n1=n1:25672, n2=n2:25672, n3=n3:25672, n4=n4:25672,
  n5=n5:25672, n6=n6:25672, n7=n7:25672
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
  n4:
    extends: *node
    environment:
      LEVERET_NAME: n4
      LEVERET_ZONE: a
      LEVERET_PEERS: *peers
      LEVERET_STREAM_ADVERTISED_PORT: "5555"
    ports: ["127.0.0.1:5675:5672", "127.0.0.1:5555:5552", "127.0.0.1:15675:15672"]
    volumes: ["n4:/var/lib/leveret"]
  n5:
    extends: *node
    environment:
      LEVERET_NAME: n5
      LEVERET_ZONE: b
      LEVERET_PEERS: *peers
      LEVERET_STREAM_ADVERTISED_PORT: "5556"
    ports: ["127.0.0.1:5676:5672", "127.0.0.1:5556:5552", "127.0.0.1:15676:15672"]
    volumes: ["n5:/var/lib/leveret"]
  n6:
    extends: *node
    environment:
      LEVERET_NAME: n6
      LEVERET_ZONE: c
      LEVERET_PEERS: *peers
      LEVERET_ROLE: non-voter
      LEVERET_STREAM_ADVERTISED_PORT: "5557"
    ports: ["127.0.0.1:5677:5672", "127.0.0.1:5557:5552", "127.0.0.1:15677:15672"]
    volumes: ["n6:/var/lib/leveret"]
  n7:
    extends: *node
    environment:
      LEVERET_NAME: n7
      LEVERET_ZONE: a
      LEVERET_PEERS: *peers
      LEVERET_ROLE: non-voter
      LEVERET_STREAM_ADVERTISED_PORT: "5558"
    ports: ["127.0.0.1:5678:5672", "127.0.0.1:5558:5552", "127.0.0.1:15678:15672"]
    volumes: ["n7:/var/lib/leveret"]

volumes:
  n1:
  n2:
  n3:
  n4:
  n5:
  n6:
  n7:
