# What every node of three-nodes.yaml and seven-nodes.yaml has in common.
services:
  node:
    image: ${LEVERET_IMAGE:-leveret}
    pull_policy: never # It is built here: see ../Dockerfile. Remove this for your own registry.
    environment:
      LEVERET_CLUSTER_SECRET: ${LEVERET_CLUSTER_SECRET:?put a long random text in .env}
      LEVERET_SECONDARY_CLUSTER_SECRET: ${LEVERET_SECONDARY_CLUSTER_SECRET:-}
      # `guest` may log in only over loopback, and so not from outside the container.
      LEVERET_DEFAULT_USER: ${LEVERET_DEFAULT_USER:-admin}
      LEVERET_DEFAULT_PASS: ${LEVERET_DEFAULT_PASS:?put the administrator's password in .env}
      # Stream clients go where the nodes tell them to. This suits clients on the host.
      LEVERET_STREAM_ADVERTISED_HOST: 127.0.0.1
    healthcheck:
      test: [CMD, leveret, ctl, check_running, --timeout, "4"]
      interval: 5s
      timeout: 10s
      start_period: 60s
    restart: unless-stopped
    stop_grace_period: 30s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 16384
