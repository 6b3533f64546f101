"""The route that serves the table of queue options."""

from starlette.responses import Response

from broker.http.calls import ApiRequest, Json, Role, Routes
from broker.http.listing import listing
from broker.model.option_row import Option
from broker.model.queue_options import OPTIONS, QUEUE_TYPES


def _option_json(option: Option) -> Json:
    values = option.values
    kinds = [kind for kind in QUEUE_TYPES if kind in option.argument + option.policy]
    return {
        "name": option.name,
        "meaning": option.meaning,
        "type": values.type,
        "expected": values.expected,
        "minimum": values.lowest,
        "maximum": values.highest,
        "policy_minimum": (option.policy_values or values).lowest,
        "policy_maximum": (option.policy_values or values).highest,
        "choices": values.choices,
        "default": {k: value for k in kinds if (value := option.default_for(k)) is not None},
        "argument": option.argument_name if option.argument else None,
        "argument_types": option.argument,
        "policy_types": option.policy,
        "ignored_by": option.ignored_by,
        "stream_refusal": option.stream_refusal,
        "precedence": {
            kind: option.precedence_for(kind).value
            for kind in option.argument
            if kind in option.policy
        },
        "operator_precedence": option.operator.value if option.operator else None,
        "compared_on_redeclare": bool(option.compared),
        "compared_types": option.compared,
        "replicas": option.replicas,
    }


async def list_queue_options(call: ApiRequest) -> Response:
    return await listing(call, map(_option_json, OPTIONS.values()))


ROUTES: Routes = [("GET", "queue-options", list_queue_options, Role.MANAGEMENT)]
