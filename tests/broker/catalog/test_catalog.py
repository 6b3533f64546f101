"""The catalog as a machine."""

import pytest

from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.records import (
    Permission,
    PolicyRecord,
    TopicPermission,
    UserRecord,
    VHostRecord,
)
from broker.model.errors import (
    NotFoundError,
)
from cluster.registry import Registry

ANN = UserRecord("ann", b"hash", "sha256", ())
SHOP = [
    changes.PutVHost(VHostRecord("shop", "The shop", ("eu",), "quorum")),
    changes.PutUser(ANN),
    changes.SetLimit("vhost", "shop", "max-queues", 3),
    changes.SetLimit("user", "ann", "max-channels", 4),
    changes.PutPermission(Permission("shop", "ann", "a", "b", "c")),
    changes.PutTopicPermission(TopicPermission("shop", "ann", "amq.topic", "d", "e")),
    changes.PutPolicy(PolicyRecord("shop", "same", "", b"")),
    changes.PutPolicy(PolicyRecord("shop", "same", "", b"", is_operator=True)),
    changes.SetParameter("cluster_name", b'"one"'),
]


def make(catalog, *wanted):
    registry = Registry()
    for change in wanted:
        catalog.make("n1", registry, change)
    return catalog


def test_a_snapshot_brings_back_everything_with_its_versions():
    catalog, restored = make(Catalog(), *SHOP), Catalog()
    restored.restore(catalog.snapshot())
    assert vars(restored) | {"vhosts": None} == vars(catalog) | {"vhosts": None}
    for part in ("record", "policies", "permissions", "topic_permissions"):
        assert getattr(restored.vhost("shop"), part) == getattr(catalog.vhost("shop"), part)


def test_a_new_user_of_the_same_name_inherits_nothing():
    catalog = make(Catalog(), *SHOP, changes.DeleteUser("ann"), changes.PutUser(ANN))
    shop = catalog.vhost("shop")
    assert (shop.permissions, shop.topic_permissions, catalog.user("ann").limits) == ({}, {}, {})


def test_updating_a_user_or_a_vhost_keeps_their_limits():
    catalog = make(Catalog(), *SHOP, *SHOP[:2])
    assert catalog.user("ann").limits == {"max-channels": 4}
    assert catalog.vhost("shop").record.limits == {"max-queues": 3}


def test_deleting_a_vhost_outdates_what_was_cached_about_it():
    catalog = make(Catalog(), *SHOP)
    policies, access = catalog.policy_version, catalog.access_version
    make(catalog, changes.DeleteVHost("shop"))
    assert catalog.policy_version > policies
    assert catalog.access_version > access


def test_a_permission_needs_its_user():
    with pytest.raises(NotFoundError, match="user 'ann' not found"):
        make(Catalog(), SHOP[0], SHOP[4])
