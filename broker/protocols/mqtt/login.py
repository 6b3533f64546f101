"""Finds the user, the vhost and the client id of an MQTT connection, by RabbitMQ's rules."""

from random import Random

import msgspec

from broker.auth.credentials import (
    AnonymousCredentials,
    CertificateCredentials,
    Credentials,
    LoginError,
    PasswordCredentials,
)
from broker.catalog.view import CatalogView
from broker.core.broker import Broker
from broker.core.counters import MQTT_3_1, MQTT_3_1_1, MQTT_5
from broker.core.guard import Guard
from broker.core.session import Session
from broker.formats.mqtt import Property
from broker.model.mqtt_options import MAX_CLIENT_ID_BYTES, MqttOptions
from broker.protocols.mqtt.codes import V3_1, V3_1_1, V5, MqttError, Reason
from broker.protocols.mqtt.packets import Connect
from broker.transport.client_info import ClientInfo
from broker.transport.tls import certified_name, certified_user

PROTOCOLS = {V3_1: MQTT_3_1, V3_1_1: MQTT_3_1_1, V5: MQTT_5}
# Global parameters, each a JSON object whose values are vhosts.
VHOSTS_BY_PORT, VHOSTS_BY_CERTIFICATE = "mqtt_port_to_vhost_mapping", "mqtt_default_vhosts"


class MqttLogins:
    """Checks a CONNECT's client id and credentials, and opens its session in the core."""

    def __init__(
        self, broker: Broker, catalog: CatalogView, options: MqttOptions, random: Random
    ) -> None:
        self._random = random
        self._broker, self._catalog, self._options = broker, catalog, options

    def client_id_of(self, connect: Connect, client: ClientInfo) -> str:
        """Assigns one if the client has sent none."""
        client_id, source = connect.client_id, self._options.client_id_from
        fault = None
        if len(client_id.encode()) > MAX_CLIENT_ID_BYTES:
            fault = f"a client id may have at most {MAX_CLIENT_ID_BYTES} bytes"
        elif {"*", "#"} & set(client_id.split(".")):
            # In a permission that names the client id, it would allow a filter with that wildcard.
            fault = "a client id may not be * or #, nor have one of them as a word between dots"
        elif not client_id and not connect.clean_start and connect.version < V5:
            fault = "a client without an id must ask for a clean session"
        elif source and certified_name(client.socket, *source) not in (None, client_id):
            fault = "the client id is not the one in the client's certificate"
        if fault:
            raise MqttError(Reason.CLIENT_IDENTIFIER_NOT_VALID, fault)
        return client_id or f"mqtt-{self._random.randbytes(16).hex()}"

    async def log_in(
        self, connect: Connect, client_id: str, client: ClientInfo, guard: Guard
    ) -> Session:
        if Property.AUTHENTICATION_METHOD in connect.properties:
            detail = "enhanced authentication is not supported; send a user name and a password"
            raise MqttError(Reason.BAD_AUTHENTICATION_METHOD, detail)
        vhost, credentials = self._read(connect, client)
        details, host = {"vhost": vhost, "client_id": client_id}, client.ends.client.host
        try:
            protocol = PROTOCOLS[connect.version]
            principal = await self._broker.authenticate(credentials, host, protocol, details)
        except LoginError:
            detail = "the login was refused; the broker's log has the cause"
            raise MqttError(Reason.BAD_USER_NAME_OR_PASSWORD, detail) from None
        return await self._broker.open(principal, vhost, guard)

    def _read(
        self, connect: Connect, client: ClientInfo
    ) -> tuple[str, Credentials | AnonymousCredentials]:
        options, certified = self._options, certified_user(client.socket)
        by_port = self._mapped(VHOSTS_BY_PORT, str(client.ends.server.port))
        vhost = (certified and self._mapped(VHOSTS_BY_CERTIFICATE, certified)) or by_port
        if connect.user is not None or connect.password is not None:
            client.mechanism, name = "PLAIN", connect.user or ""
            if ":" in name and not (certified and vhost):
                vhost, _, name = name.rpartition(":")
            return vhost or options.vhost, PasswordCredentials(name, connect.password or b"")
        if options.certificate_login and certified:
            client.mechanism = "EXTERNAL"
            return vhost or options.vhost, CertificateCredentials(certified)
        if not options.allow_anonymous:
            detail = "a user name and a password are required, as mqtt.allow_anonymous is false"
            raise MqttError(Reason.BAD_USER_NAME_OR_PASSWORD, detail)
        client.mechanism = "ANONYMOUS"
        return vhost or options.vhost, AnonymousCredentials()

    def _mapped(self, parameter: str, key: str) -> str | None:
        if (json := self._catalog.now.parameters.get(parameter)) is None:
            return None
        try:
            return msgspec.json.decode(json, type=dict[str, str]).get(key)
        except msgspec.DecodeError:
            detail = f"the global parameter {parameter} must be an object whose values are vhosts"
            raise MqttError(Reason.SERVER_UNAVAILABLE, detail) from None
