#!/bin/sh
# Lays out the image: its commands, its directories, and what RabbitMQ's image has in their places.
set -eu

install -m 755 "$(dirname "$0")/entrypoint.sh" /usr/local/bin/docker-entrypoint.sh
for command in leveret rabbitmq-server rabbitmqctl rabbitmq-diagnostics rabbitmq-plugins \
  rabbitmq-queues rabbitmq-streams rabbitmq-upgrade rabbitmqadmin; do
  ln -s docker-entrypoint.sh "/usr/local/bin/$command"
done

groupadd --non-unique --gid 999 rabbitmq
useradd --non-unique --system --uid 999 --gid rabbitmq --home-dir /var/lib/rabbitmq rabbitmq

# Any user may write these, as in RabbitMQ's image, so that a container can run as any.
install -d -m 1777 -o 10001 -g 10001 /var/lib/leveret
install -d -m 1777 -o rabbitmq -g rabbitmq /var/lib/rabbitmq /var/log/rabbitmq
install -d -m 1777 /etc/rabbitmq /etc/rabbitmq/conf.d
echo '[rabbitmq_management,rabbitmq_prometheus,rabbitmq_stream].' >/etc/rabbitmq/enabled_plugins
chmod 666 /etc/rabbitmq/enabled_plugins

# RabbitMQ's image starts as root to get at its volume. This one must also run where root has no
# rights or is forbidden, so it has three narrow helpers instead. Two become RabbitMQ's users, and
# one makes a directory whoever owns its parent. None of them makes anyone root.
helpers=/usr/local/libexec/leveret
install -D -m 6755 -o 999 -g 999 "$(command -v setpriv)" $helpers/as-999
install -m 6755 -o 100 -g 101 "$(command -v setpriv)" $helpers/as-100
install -m 755 "$(command -v mkdir)" $helpers/mkdir
python3 - $helpers/mkdir <<'PYTHON'
import os, struct, sys

REVISION_2, EFFECTIVE, CAP_DAC_OVERRIDE = 0x02000000, 1, 1
capability = struct.pack("<5I", REVISION_2 | EFFECTIVE, 1 << CAP_DAC_OVERRIDE, 0, 0, 0)
os.setxattr(sys.argv[1], "security.capability", capability)
PYTHON
