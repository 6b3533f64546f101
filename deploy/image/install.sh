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
# rights or is forbidden, so it has two helpers for each of RabbitMQ's users instead. One becomes
# that user, and one makes a directory for that user, whoever owns its parent. Only the user that
# a container starts as can enter their directory.
helpers=/usr/local/libexec/leveret
install -d -m 500 -o 10001 -g 10001 $helpers
for ids in 999:999 100:101; do
  user=${ids%:*} group=${ids#*:}
  install -m 6555 -o "$user" -g "$group" "$(command -v setpriv)" "$helpers/as-$user"
  install -m 6555 -o "$user" -g "$group" "$(command -v mkdir)" "$helpers/mkdir-$user"
done
python3 - $helpers/mkdir-* <<'PYTHON'
import os, struct, sys

REVISION_2, EFFECTIVE, CAP_DAC_OVERRIDE = 0x02000000, 1, 1
capability = struct.pack("<5I", REVISION_2 | EFFECTIVE, 1 << CAP_DAC_OVERRIDE, 0, 0, 0)
for path in sys.argv[1:]:
    os.setxattr(path, "security.capability", capability)
PYTHON
