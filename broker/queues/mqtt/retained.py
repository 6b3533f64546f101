"""A vhost's retained messages: the last one that was published with RETAIN to each topic."""

from bisect import bisect_left, insort

from broker.queues.mqtt.copies import FLAG_BITS
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.state import StoreState
from broker.routing.mqtt_filters import has_wildcards, matches


class RetainedMessages:
    """Keeps one copy for each topic within the limits, and finds those that a filter matches."""

    def __init__(self, state: StoreState, messages: StoredMessages) -> None:
        self._state, self._messages = state, messages
        self.topics = sorted(state.retained)
        self.message_ids = {copy >> FLAG_BITS for copy in state.retained.values()}
        self.size_bytes = sum(map(messages.size_of, state.retained.values()))

    def refusal(self, topic: str, size_bytes: int) -> str | None:
        """Why a message cannot be retained, if a limit forbids it. Size 0 clears the topic."""
        if not size_bytes:
            return None
        limits, former = self._state.limits, self._state.retained.get(topic)
        if former is None and len(self.topics) >= limits.retained_messages:
            return (
                f"the vhost has reached its limit of {limits.retained_messages} retained messages"
            )
        growth_bytes = size_bytes - (self._messages.size_of(former) if former else 0)
        if growth_bytes > 0 and self.size_bytes + growth_bytes > limits.retained_bytes:
            return f"the vhost's retained messages may take at most {limits.retained_bytes} bytes"
        return None

    def put(self, topic: str, message_id: int, qos: int) -> None:
        self._messages.duplicate([copy := message_id << FLAG_BITS | qos])
        if (former := self._state.retained.get(topic)) is None:
            insort(self.topics, topic)
        else:
            self._release(former)
        self._state.retained[topic] = copy
        self.message_ids.add(message_id)
        self.size_bytes += self._messages.size_of(copy)

    def clear(self, topic: str) -> None:
        if (former := self._state.retained.pop(topic, None)) is not None:
            del self.topics[bisect_left(self.topics, topic)]
            self._release(former)

    def _release(self, copy: int) -> None:
        self.message_ids.remove(copy >> FLAG_BITS)
        self.size_bytes -= self._messages.size_of(copy)
        self._messages.release([copy])

    def matching(self, topic_filter: str) -> list[int]:
        """The copies, by topic. Only topics that begin as the filter does are looked at."""
        retained, topics = self._state.retained, self.topics
        if not has_wildcards(topic_filter):
            return [retained[topic_filter]] if topic_filter in retained else []
        literal = topic_filter.replace("#", "+").partition("+")[0]
        # These topics end where the last "/" would become the next character, which is "0".
        start = bisect_left(topics, literal)
        stop = bisect_left(topics, literal[:-1] + "0") if literal else len(topics)
        candidates = topics[start:stop]
        if literal[:-1] in retained:  # "a/#" matches "a" too.
            candidates.insert(0, literal[:-1])
        if literal and topic_filter == literal + "#":
            return [retained[topic] for topic in candidates]
        # Looking for a substring is far cheaper than matching, and rules out most topics.
        if part := max(topic_filter.removesuffix("/#").split("+")[1:], key=len, default=""):
            candidates = [topic for topic in candidates if part in topic]
        return [retained[topic] for topic in candidates if matches(topic_filter, topic)]
