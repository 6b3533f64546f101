# From the root of the checkout:
#
#   docker build -f deploy/Dockerfile -t leveret .
#
# BASE_IMAGE is Debian or Ubuntu with Python 3.11 or later and its venv module. For a build without
# a network, first put the dependencies, for the base image's Python, in wheels/:
#
#   pip download --dest wheels --only-binary=:all: --python-version=3.13 hatchling .
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
COPY . /source
RUN if [ -d /source/wheels ]; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/source/wheels; fi \
    && python3 -m venv /opt/leveret \
    && /opt/leveret/bin/pip install --no-cache-dir /source

FROM ${BASE_IMAGE}
COPY --from=build /opt/leveret /opt/leveret
COPY --from=build /source/deploy/image /opt/leveret/image
RUN sh /opt/leveret/image/install.sh
# The data is one level down, because the root of a mounted disk holds lost+found. The entry point
# moves it if a volume is mounted where RabbitMQ has its own.
ENV PATH=$PATH:/opt/leveret/bin \
    HOME=/var/lib/rabbitmq \
    LEVERET_BIND=:: \
    LEVERET_WORKERS=auto \
    LEVERET_CONTROL_SOCKET=/dev/shm/leveret.sock \
    LEVERET_DATA_DIR=/var/lib/leveret/data
USER 10001:10001
WORKDIR /var/lib/leveret
VOLUME /var/lib/leveret
EXPOSE 5552 5671 5672 15671 15672 15691 15692 25672
ENTRYPOINT ["docker-entrypoint.sh"]
CMD ["serve"]
