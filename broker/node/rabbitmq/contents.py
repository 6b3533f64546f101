"""The keys that say what a cluster holds: its first users, each vhost's defaults, definitions."""

from pathlib import Path
from random import SystemRandom

from broker.auth.passwords import HASHING, PasswordHasher
from broker.catalog.defaults import VHostDefaults
from broker.catalog.policy_keys import APPLY_TO, check_definition
from broker.catalog.records import Permission, PolicyRecord, UserRecord
from broker.formats.tables import canonical
from broker.model.errors import BrokerError
from broker.model.queue_options import DEFAULT_VOTERS, QUEUE_TYPES
from broker.node.rabbitmq import files, values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_filled, parse_label, parse_path, parse_vhost

RIGHTS = ("configure", "write", "read")
DEFINITIONS = ("load_definitions", "definitions.local.path", "management.load_definitions")
POLICY, LIMITS = "default_policies.operator", "default_limits.vhosts"
HASHING_MODULE, MODULE_PREFIX = "password_hashing_module", "rabbit_password_hashing_"
GROUP_SIZES = (
    "quorum_queue.initial_cluster_size",
    "quorum_queue.continuous_membership_reconciliation.target_group_size",
)


def _queue_type(text: str) -> str:
    return values.choice(*QUEUE_TYPES)(text.removeprefix("rabbit_").removesuffix("_queue"))


def _names(text: str) -> list[str]:
    return [parse_label(name) for name in text.split(",") if name.strip()]


KEYS: Keys = {
    "default_user anonymous_login_user": parse_filled,
    "default_pass anonymous_login_pass default_users.*.password": values.password,
    "default_vhost event_exchange.vhost": parse_vhost,
    "default_user_tags.* loopback_users.* definitions.skip_if_unchanged": values.switch,
    "default_permissions.{configure,write,read}": values.pattern,
    "default_users.*.{vhost_pattern,configure,write,read}": values.pattern,
    "default_users.*.tags": _names,
    "loopback_users": values.choice("none"),
    HASHING_MODULE: values.choice(*(MODULE_PREFIX + each for each in ("sha256", "sha512", "md5"))),
    "default_queue_type": _queue_type,
    " ".join(GROUP_SIZES): values.integer(1, 255),
    f"{LIMITS}.*.pattern {POLICY}.*.{{vhost,queue}}_pattern": values.pattern,
    f"{LIMITS}.*.max_{{connections,queues}}": values.integer(),
    f"{POLICY}.*.apply_to": values.choice(*(each for each in APPLY_TO if each != "exchanges")),
    f"{POLICY}.*.{{expires,message_ttl}}": values.duration_ms,
    f"{POLICY}.*.{{max_length,max_in_memory_length,delivery_limit}}": values.integer(),
    f"{POLICY}.*.max_{{length,in_memory}}_bytes": values.binary_size,
    f"{POLICY}.*.classic_queues.{{ha_mode,ha_sync_mode}}": parse_filled,
    f"{POLICY}.*.classic_queues.ha_params": lambda t: int(t) if t.isdecimal() else _names(t),
    f"{POLICY}.*.classic_queues.queue_version": values.integer(1, 2),
    " ".join(DEFINITIONS): parse_path,
    "definitions.import_backend": values.choice(
        "local_filesystem", "local", "rabbit_definitions_import_local_filesystem"
    ),
    "cluster_name": parse_label,
}


def translate(conf: Conf) -> Values:
    found = conf.renamed(
        default_user="default_user",
        default_pass="default_pass",
        anonymous_login_user="anonymous_login_user",
        anonymous_login_pass="anonymous_login_pass",
        default_vhost="default_vhost",
        event_vhost="event_exchange.vhost",
        cluster_name="cluster_name",
        skips_unchanged_definitions="definitions.skip_if_unchanged",
    )
    if conf.get("loopback_users"):
        found["loopback_users"] = ()
    elif conf.each("loopback_users"):  # As in RabbitMQ, these replace guest.
        found["loopback_users"] = _switched_on(conf, "loopback_users")
    if conf.each("default_user_tags"):
        found["default_user_tags"] = _switched_on(conf, "default_user_tags")
    found["default_permissions"] = _rights(conf, "default_permissions")
    found["password_hashing"], found["quorum_voters"] = _hashing(conf), _quorum_voters(conf)
    found["vhost_defaults"] = VHostDefaults(
        conf.get("default_queue_type", "classic"),
        tuple(_limits(conf, prefix) for prefix in conf.groups(LIMITS).values()),
        tuple(_policy(conf, *group) for group in conf.groups(POLICY).items()),
        tuple(_user(conf, *group) for group in conf.groups("default_users").items()),
    )
    if "load_definitions" not in conf.given:
        found["definition_files"] = _definition_files(conf)
    return found


def _hashing(conf: Conf) -> str:
    name: str = conf.get(HASHING_MODULE, HASHING).removeprefix(MODULE_PREFIX)
    if name == "md5":
        conf.remark(HASHING_MODULE, "new passwords are hashed with SHA-256, and not with MD5")
        return HASHING
    return name


def _quorum_voters(conf: Conf) -> int:
    """The number also applies to queues that exist, so it must not take copies from them."""
    sizes: dict[str, int] = {key: conf.get(key, DEFAULT_VOTERS) for key in GROUP_SIZES}
    for key, size in sizes.items():
        if size < DEFAULT_VOTERS:
            conf.remark(key, "a queue has fewer than 3 voters only by its argument or its policy")
    return max(DEFAULT_VOTERS, *sizes.values())


def _switched_on(conf: Conf, prefix: str) -> tuple[str, ...]:
    return tuple(name for name, is_on in conf.each(prefix).items() if is_on)


def _rights(conf: Conf, prefix: str) -> tuple[str, ...]:
    return tuple(conf.get(f"{prefix}.{right}", ".*") for right in RIGHTS)


def _limits(conf: Conf, prefix: str) -> tuple[str, dict[str, int]]:
    limits = {name.replace("_", "-"): value for name, value in conf.each(prefix).items()}
    return limits.pop("pattern", ".*"), limits


def _policy(conf: Conf, name: str, prefix: str) -> tuple[str, PolicyRecord]:
    written = conf.each(prefix) | conf.each(f"{prefix}.classic_queues")
    vhosts, queues = written.pop("vhost_pattern", ".*"), written.pop("queue_pattern", ".*")
    apply_to = written.pop("apply_to", "all")
    definition = {key.replace("_", "-"): value for key, value in written.items()}
    try:
        check_definition(definition, is_operator=True)
    except BrokerError as error:
        raise conf.refusal(conf.under(prefix)[0], f"makes no policy: {error.detail}") from error
    return vhosts, PolicyRecord("", name, queues, canonical(definition), apply_to, 0, True)


def _user(conf: Conf, name: str, prefix: str) -> tuple[str, UserRecord, Permission]:
    tags, password = tuple(conf.get(f"{prefix}.tags", ())), conf.get(f"{prefix}.password")
    user = UserRecord(name, b"", HASHING, tags)
    if password:
        user = PasswordHasher(SystemRandom(), _hashing(conf)).new_user(name, password, tags)
    rights = Permission("", name, *_rights(conf, prefix))
    return conf.get(f"{prefix}.vhost_pattern", ".*"), user, rights


def _definition_files(conf: Conf) -> tuple[Path, ...] | None:
    paths = {key: path for key in DEFINITIONS if (path := conf.path(key))}
    if not paths:
        if conf.get("definitions.import_backend"):
            raise conf.refusal("definitions.import_backend", "needs definitions.local.path")
        return None
    for key, path in paths.items():
        if not path.exists():
            raise conf.refusal(key, f"names {path}, which does not exist")
    return tuple(dict.fromkeys(each for path in paths.values() for each in files.files_at(path)))
