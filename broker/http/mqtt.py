"""Routes about MQTT's sessions and retained messages."""

from functools import partial

from starlette.responses import Response

from broker.core.mqtt_listing import MqttListing, Subject
from broker.http.calls import ApiRequest, Role, Routes, no_content, not_found
from broker.http.listing import ListAnswer
from broker.model.mqtt_options import MAX_CLIENT_ID_BYTES


class MqttStoreRoutes:
    """Lists what a vhost's MQTT store holds, and deletes sessions."""

    def __init__(self, listing: MqttListing) -> None:
        self._listing = listing

    def routes(self) -> Routes:
        return [
            ("GET", "mqtt/sessions/{vhost}", partial(self._list, "sessions"), Role.MONITORING),
            ("GET", "mqtt/retained/{vhost}", partial(self._list, "retained"), Role.MONITORING),
            ("DELETE", "mqtt/sessions/{vhost}/{client_id}", self.delete_session),
        ]

    async def _list(self, subject: Subject, call: ApiRequest) -> Response:
        answer = ListAnswer(call)
        if routes := call.vhost.mqtt:
            async for rows in self._listing.pages(routes.record, subject):
                await answer.add(rows)
        return await answer.finish()

    async def delete_session(self, call: ApiRequest) -> Response:
        vhost, client_id = call.vhost, call.name("client_id", MAX_CLIENT_ID_BYTES)
        if not (vhost.mqtt and await self._listing.delete_session(vhost.mqtt.record, client_id)):
            raise not_found(f"no MQTT session '{client_id}' in vhost '{vhost.name}'")
        await call.catalog.record("mqtt_session.deleted", vhost=vhost.name, name=client_id)
        return no_content()
