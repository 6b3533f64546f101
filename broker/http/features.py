"""Routes from which tools learn what the broker can do."""

from starlette.responses import Response

from broker.http.calls import ApiRequest, Role, Routes, json_response, no_content
from broker.http.listing import listing

# Tools look for these before they use a feature, or before they upgrade a node.
FEATURE_FLAGS = """
    classic_mirrored_queue_version classic_queue_type_delivery_support detailed_queues_endpoint
    direct_exchange_routing_v2 drop_unroutable_metric empty_basic_get_metric feature_flags_v2
    implicit_default_bindings khepri_db listener_records_in_ets maintenance_mode_status
    message_containers message_containers_deaths_v2 quorum_queue quorum_queue_non_voters
    rabbitmq_4.0.0 rabbitmq_4.1.0 rabbitmq_4.2.0 restart_streams stream_filtering stream_queue
    stream_sac_coordinator_unblock_group stream_single_active_consumer
    stream_update_config_command tracking_records_in_ets user_limits virtual_host_metadata
"""
_EVERY_FLAG = {
    "state": "enabled",
    "stability": "required",
    "require_level": "hard",
    "experiment_level": "supported",
    "provided_by": "rabbit",
    "desc": "",
    "doc_url": "",
    "callbacks": (),
}
# Things of which there are none here, and for which monitors still ask.
_EMPTY_LISTS = "deprecated-features deprecated-features/used extensions"


async def list_feature_flags(call: ApiRequest) -> Response:
    return await listing(call, ({"name": name, **_EVERY_FLAG} for name in FEATURE_FLAGS.split()))


async def enable_feature_flag(call: ApiRequest) -> Response:
    return no_content()


async def list_nothing(call: ApiRequest) -> Response:
    return json_response([])


ROUTES: Routes = [
    ("GET", "feature-flags", list_feature_flags, Role.MANAGEMENT),
    ("PUT", "feature-flags/{flag}/enable", enable_feature_flag),
    *(("GET", path, list_nothing, Role.MANAGEMENT) for path in _EMPTY_LISTS.split()),
]
