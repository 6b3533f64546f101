#!/bin/sh
# The image's entry point, and each of its commands under a link of that name. It finds the node's
# data and becomes the user that owns it, so that a command in the container acts as the node does.
set -eu

OWN_DATA=/var/lib/leveret/data
OWN_USER=10001
HELPERS=/usr/local/libexec/leveret

# Prints where a container that was set up for RabbitMQ keeps its data, if it has such a place.
rabbitmq_volume() {
  if [ -n "${RABBITMQ_MNESIA_DIR:-${RABBITMQ_MNESIA_BASE:-}}" ]; then
    echo "${RABBITMQ_MNESIA_DIR:-$RABBITMQ_MNESIA_BASE}"
    return
  fi
  # The innermost comes first, since the one around it may last no longer than the container.
  for path in /var/lib/rabbitmq/mnesia/*@* /var/lib/rabbitmq/mnesia /var/lib/rabbitmq; do
    if mountpoint -q "$path" 2>/dev/null; then
      echo "$path"
      return
    fi
  done
}

# Starts over as RabbitMQ's user, which is 100 in its Alpine images and 999 in the others.
# Under no-new-privileges that is impossible, and the volume's own permissions must do.
become_owner() {
  case $(stat -c %u "$volume/leveret" 2>/dev/null || stat -c %u "$volume" 2>/dev/null) in
    "$OWN_USER") return ;;
    100) user=100 group=101 ;;
    *) user=999 group=999 ;;
  esac
  # Docker gives a missing host directory to root, so it may take the helper to make ours in it.
  if [ "$command" = rabbitmq-server ] || [ "$command ${2:-}" = "leveret serve" ]; then
    "$HELPERS/mkdir-$user" -p "$volume/leveret" 2>/dev/null || :
  fi
  set -- "$HELPERS/as-$user" "--reuid=$user" "--regid=$group" --keep-groups "$@"
  if "$1" "$2" "$3" "$4" true 2>/dev/null; then exec "$@"; fi
}

make_data_directory() {
  mkdir -p "$LEVERET_DATA_DIR" 2>/dev/null || :
  if [ ! -w "$LEVERET_DATA_DIR" ]; then
    echo "Error: user $(id -u) cannot write $LEVERET_DATA_DIR; run the container as its owner," \
      "or as that of $volume" >&2
    exit 1
  fi
}

command=${0##*/}
if [ "$command" = docker-entrypoint.sh ]; then
  case ${1:--} in
    -*) ;;
    *) if command -v "$1" >/dev/null; then exec "$@"; fi ;;
  esac
  command=leveret
fi

volume=
[ "${LEVERET_DATA_DIR:-$OWN_DATA}" != "$OWN_DATA" ] || volume=$(rabbitmq_volume)
if [ -n "$volume" ] && [ -e "$OWN_DATA" ]; then
  if [ -e "$volume/leveret" ]; then
    echo "Error: both $OWN_DATA and $volume/leveret hold a node's data; mount only one" >&2
    exit 1
  fi
  unused=$volume volume=
fi
if [ -n "$volume" ]; then
  [ "$(id -u)" != "$OWN_USER" ] || become_owner "/usr/local/bin/$command" "$@"
  export LEVERET_DATA_DIR="$volume/leveret"
fi

if [ -n "$volume" ] || [ "$command" = rabbitmq-server ] ||
  [ "${RABBITMQ_DEFAULT_USER:-}" = guest ]; then
  export LEVERET_RABBITMQ_IMAGE_DEFAULTS="${LEVERET_RABBITMQ_IMAGE_DEFAULTS:-true}"
fi
case $command in
  leveret) ;;
  rabbitmq-server) set -- serve "$@" ;;
  *) set -- "$command" "$@" ;;
esac
if [ "${1:-}" = dev ]; then # Its several nodes cannot share one socket or one port for metrics.
  unset LEVERET_CONTROL_SOCKET
else
  export LEVERET_CONFIG="${LEVERET_CONFIG:-/etc/rabbitmq}"
fi
if [ "${1:-}" != serve ]; then exec /opt/leveret/bin/leveret "$@"; fi

[ -z "${unused:-}" ] || echo "Warning: the data stays in $OWN_DATA, and $unused is not used" >&2
[ -z "$volume" ] || make_data_directory
# The node itself can never use the helpers.
exec setpriv --no-new-privs /opt/leveret/bin/leveret "$@"
