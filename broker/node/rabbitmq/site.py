"""The keys that put the management API under a path, and open it to other sites' pages."""

from broker.http.site import ANY_ORIGIN, Site
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_url_path

PREFIX = "management.path_prefix"
ORIGINS, MAX_AGE = "management.cors.allow_origins", "management.cors.max_age"


def _prefix(text: str) -> str:
    return parse_url_path("/" + text.removeprefix("/")) if text != "/" else ""


KEYS: Keys = {
    PREFIX: _prefix,
    ORIGINS: values.choice("none"),
    f"{ORIGINS}.*": values.origin_or_any,
    MAX_AGE: values.integer(),
}


def translate(conf: Conf) -> Values:
    keys = [] if conf.get(ORIGINS) else conf.under(ORIGINS)
    for key in keys:
        if conf.get(key) == ANY_ORIGIN:
            conf.remark(key, "any web page may call the HTTP API through its visitor's browser")
    max_age_s = conf.get(MAX_AGE, Site().preflight_max_age_s)
    return {"http_site": Site(conf.get(PREFIX, ""), tuple(map(conf.get, keys)), max_age_s)}
