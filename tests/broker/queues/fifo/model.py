"""A queue as plain lists of messages: slow, and easy to believe."""

from dataclasses import dataclass
from math import inf

from broker.model.message import Outcome
from broker.queues.fifo.operations import DeadLetterReason


@dataclass
class Letter:
    id: int
    size: int
    priority: int
    enqueued_ms: int
    ttl_ms: int | None
    key: bytes | None
    persistent: bool = True
    returns: int = 0
    failures: int = 0
    due_ms: int = 0


def or_unlimited(limit):
    return inf if limit is None else limit


class Model:
    """One consumer, holder 0, and any number of gets."""

    def __init__(self, rules):
        self.rules, self.now_ms, self.credit = rules, 0, 0
        self.fresh, self.returned, self.retrying, self.dead = [], [], [], []
        self.held = {}  # Holder and letter, by id.
        self.seen = {}
        self.delivered = []

    @property
    def ready(self):
        return self.returned + self.fresh

    def _remove(self, letter):
        (self.returned if letter in self.returned else self.fresh).remove(letter)

    def _heads(self):
        priorities = sorted({letter.priority for letter in self.fresh}, reverse=True)
        lanes = [next(each for each in self.fresh if each.priority == p) for p in priorities]
        return self.returned[:1] + lanes

    def _fits(self, letters, dead=()):
        letters = [*letters, *self.retrying, *dead]
        return len(letters) <= or_unlimited(self.rules.max_length) and sum(
            letter.size for letter in letters
        ) <= or_unlimited(self.rules.max_length_bytes)

    def _kill(self, letter, death):
        if self.rules.dead_letter_exchange is not None:
            self.dead.append((letter, death))

    def _has_expired(self, letter):
        ttl_ms = min(or_unlimited(letter.ttl_ms), or_unlimited(self.rules.message_ttl_ms))
        return self.now_ms > letter.enqueued_ms + ttl_ms

    def _next(self):
        while expired := [head for head in self._heads() if self._has_expired(head)]:
            self._remove(expired[0])
            self._kill(expired[0], DeadLetterReason.EXPIRED)
        heads = self._heads()
        if self.rules.is_classic:
            return max(heads, key=lambda head: head.priority, default=None)
        return heads[0] if heads else None

    def _deliver(self, letter, holder):
        self._remove(letter)
        self.held[letter.id] = holder, letter
        self.delivered.append((holder, letter.id, letter.returns, letter.failures))

    def _dispatch(self):
        while (letter := self._next()) and self.credit:
            self.credit -= 1
            self._deliver(letter, 0)

    def _give_back(self, letter):
        self.returned.append(letter)
        if self.rules.is_classic:
            self.returned.sort(key=lambda each: (-each.priority, each.id))

    def finish_entry(self):
        for letter in sorted(self.retrying, key=lambda each: (each.due_ms, each.id)):
            if letter.due_ms <= self.now_ms:
                self.retrying.remove(letter)
                self._give_back(letter)
        self._dispatch()
        while self.rules.overflow == "drop-head" and self.ready and not self._fits(self.ready):
            self._remove(victim := min(self._heads(), key=lambda head: head.priority))
            self._kill(victim, DeadLetterReason.MAXLEN)

    def enqueue(self, letters):
        """How many were accepted."""
        rules, rule = self.rules, self.rules.deduplication
        for position, letter in enumerate(letters):
            if rule and letter.key in self.seen:
                age_ms = self.now_ms - self.seen[letter.key]
                if age_ms < or_unlimited(rule.ttl_ms):
                    continue
            if rules.overflow != "drop-head":
                self._dispatch()
                dead = [each for each, _ in self.dead] if rules.dead_letter_at_least_once else ()
                if not self._fits([*self.ready, letter], dead):
                    for refused in letters[position:] * (rules.overflow == "reject-publish-dlx"):
                        self._kill(refused, DeadLetterReason.MAXLEN)
                    return position
            self.fresh.append(letter)
            if rules.overflow != "drop-head":
                self._dispatch()
            if rule and letter.key:
                self.seen.pop(letter.key, None)
                self.seen = dict([*self.seen.items(), (letter.key, self.now_ms)][-rule.max_keys :])
        return len(letters)

    def get(self, holder):
        self.finish_entry()
        if letter := self._next():
            self._deliver(letter, holder)

    def settle(self, message_id, outcome):
        _, letter = self.held.pop(message_id)
        if outcome is Outcome.REJECT:
            self._kill(letter, DeadLetterReason.REJECTED)
        if outcome not in (Outcome.REQUEUE, Outcome.RETURN):
            return
        has_failed, retry = outcome is Outcome.REQUEUE, self.rules.retry
        letter.returns += 1
        letter.failures += has_failed
        if letter.failures > or_unlimited(self.rules.delivery_limit):
            self._kill(letter, DeadLetterReason.DELIVERY_LIMIT)
        elif retry and retry.type != ("returned" if has_failed else "failed"):
            letter.due_ms = self.now_ms + min(retry.min_ms * (letter.failures or 1), retry.max_ms)
            self.retrying.append(letter)
        else:
            self._give_back(letter)
