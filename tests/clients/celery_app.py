"""An ordinary Celery application, shared by the test and its worker."""

import os

from celery import Celery
from kombu import Exchange, Queue


def make_app(urls):
    app = Celery("orders", broker=urls, backend="rpc://", set_as_current=False)
    quorum = {"x-queue-type": "quorum"}
    app.conf.update(
        task_queues=[Queue("celery", Exchange("tasks", "topic"), "celery", queue_arguments=quorum)],
        task_default_exchange="tasks",
        task_default_exchange_type="topic",
        task_acks_late=True,
        broker_transport_options={"confirm_publish": True},
        broker_native_delayed_delivery_queue_type="quorum",
    )

    @app.task(name="add", shared=False)
    def add(a, b):
        return a + b

    return app


def __getattr__(name):
    """The worker finds its application here."""
    if name != "app":
        raise AttributeError(name)
    return make_app(os.environ["ORDERS_BROKERS"].split(";"))
