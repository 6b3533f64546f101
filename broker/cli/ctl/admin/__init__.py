"""The forms of rabbitmqadmin 1 and 2, such as `declare queue name=q` and `queues list`."""

from broker.cli.ctl.admin import access, bridges, cluster, listings, messages, policies, topology
from broker.cli.ctl.admin.forms import gather

FORMS = {
    spelling: form
    for module in (topology, messages, access, policies, bridges, listings, cluster)
    for spelling, form in module.forms.items()
}

# In `ctl`, the word rebalance begins a verb of rabbitmq-queues, which also takes this form.
section = gather({key: form for key, form in FORMS.items() if key != "rebalance queues"})
