"""The forms of rabbitmqadmin 1 and 2, such as `declare queue name=q` and `queues list`."""

from broker.cli.ctl.admin import access, cluster, listings, messages, policies, topology
from broker.cli.ctl.admin.forms import gather

section = gather(
    module.forms for module in (topology, messages, access, policies, listings, cluster)
)
