"""Runs the rounds of the overload drill, and checks what each leaves behind."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from random import SystemRandom
from statistics import quantiles

import trio

from chaos.clusters.base import Cluster, ClusterError, wait_for
from chaos.clusters.memory_caps import cap_memory
from chaos.drills.drill import Drill, describe, planned_nodes
from chaos.drills.overload import steady_client
from chaos.drills.overload.load import Clients, Load, queue_record
from chaos.drills.overload.observations import LogWatch, leftovers, scrape
from chaos.drills.overload.plan import KINDS, Part, Round, draw_round
from chaos.drills.overload.raw_clients import VHOST
from cluster.node_health import IDLE_CHECK_EVERY_S
from storage.limits import MIB

CAP_BYTES = 256 * MIB  # For each worker.
PREPARE_TIMEOUT_S = 120
RECOVERY_TIMEOUT_S = 60
POLL_S = 0.5
SHOWN = 5
INDENT = " " * 7


def overload(
    drill: Drill,
    minutes: float = 30,
    seed: int | None = None,
    first_round: int = 1,
    kinds: Sequence[str] = tuple(KINDS),
    workers: int = 1,
) -> None:
    """Rounds start until the time is up, a node has died, or the cluster does not recover."""
    seed = SystemRandom().randrange(1_000_000) if seed is None else seed
    run = _OverloadRun(drill, workers)
    cap = f"{workers * CAP_BYTES // MIB} MiB by {run.capped_by}"
    drill.echo(f"Seed {seed}. Each node has {workers} worker(s), and is capped at {cap}.")
    ends_at_s = time.monotonic() + 60 * minutes
    for number in count(first_round):
        mix = draw_round(seed, number, kinds, run.nodes)
        drill.echo(f"Round {number}, {mix.seconds} s: {' '.join(map(str, mix.parts))}")
        if not run.play(mix) or time.monotonic() >= ends_at_s:
            break
    run.conclude()


class _OverloadRun:
    """Keeps three capped nodes and the well-behaved clients going, and judges the rounds."""

    def __init__(self, drill: Drill, workers: int) -> None:
        self._drill, self.nodes = drill, planned_nodes(drill.stack, 3)
        for node in self.nodes:
            node.command += "--workers", str(workers)
        self._cap = cap_memory(drill.stack, self.nodes, workers * CAP_BYTES)
        self.capped_by = self._cap.description
        Cluster(self.nodes).start(drill.stack)
        # If queues exist when a node's arrival is noticed, leaders are rebalanced a minute later.
        time.sleep(2 * IDLE_CHECK_EVERY_S)
        # Every node leads one queue that lasts, so the loss of any leader shows in a term.
        self._lasting_queues = steady_client.QUEUE, "idle-2", "idle-3"
        for node, queue in zip(self.nodes, self._lasting_queues, strict=True):
            node.api("PUT", f"queues/%2F/{queue}", queue_record(queue, "quorum"))
            Cluster(self.nodes).leader_of(queue)
        _, second, third = self.nodes
        self._steady = steady_client.SteadyClient(drill.stack, second, third, drill.messages_per_s)
        wait_for(self._steady.update, "the first confirm")
        self._first_terms, self._logs = self._terms(), LogWatch(self.nodes)
        self._logs.skip_start()
        self._peak_bytes = dict.fromkeys(self.nodes, 0)
        self._loads: list[Load] = []
        self._accounted = 0
        self._lost: list[str] = []
        self._unrecovered: list[str] = []

    def play(self, mix: Round) -> bool:
        """Returns whether the cluster is fit for another round."""
        loads, observer = [part.load for part in mix.parts], self.nodes[0]
        self._loads += loads
        try:
            observer.api("PUT", f"vhosts/{VHOST}", {}, RECOVERY_TIMEOUT_S)
            trio.run(self._run_clients, mix)
            self._lost += self._lasting(partial(self._missing_messages, loads))
            self._accounted += sum(load.confirmed for load in loads)
            observer.api("DELETE", f"vhosts/{VHOST}", None, RECOVERY_TIMEOUT_S)
            self._unrecovered += self._lasting(self._leftovers)
        except (OSError, ClusterError) as error:
            self._unrecovered.append(str(error))
        self._report_round(loads)
        return not self._unrecovered and not self._deaths()

    async def _run_clients(self, mix: Round) -> None:
        prepared: list[tuple[Load, Clients]] = []

        async def prepare(part: Part) -> None:
            with part.load.counting_refusals(), trio.move_on_after(PREPARE_TIMEOUT_S) as timer:
                prepared.append((part.load, await part.kind.prepare(part.load, **part.parameters)))
            if timer.cancelled_caught:
                part.load.errors[f"its queues were not ready within {PREPARE_TIMEOUT_S} s"] += 1

        async with trio.open_nursery() as nursery:
            for part in mix.parts:
                nursery.start_soon(prepare, part)
        with trio.move_on_after(mix.seconds):
            async with trio.open_nursery() as nursery:
                for load, clients in prepared:
                    nursery.start_soon(load.run, clients)

    def _lasting(self, find_problems: Callable[[], list[str]]) -> list[str]:
        """The problems that do not go away by themselves in time."""
        deadline_s = time.monotonic() + RECOVERY_TIMEOUT_S
        while not self._deaths():
            is_late = time.monotonic() > deadline_s
            try:
                if not (problems := find_problems()) or is_late:
                    return problems
            except OSError:
                if is_late:
                    raise
            time.sleep(POLL_S)
        raise ClusterError("a node is down")

    def _missing_messages(self, loads: Sequence[Load]) -> list[str]:
        queues = self.nodes[0].api("GET", f"queues/{VHOST}?columns=name,messages")
        depths = {queue["name"]: queue.get("messages") or 0 for queue in queues}
        missing = {load.name: load.count_missing(depths) for load in loads}
        return [f"{number:,} of {name}" for name, number in missing.items() if number]

    def _leftovers(self) -> list[str]:
        return [each for node in self.nodes for each in leftovers(node)]

    def _deaths(self) -> list[str]:
        return [
            f"{node.name} was killed for its memory"
            if self._cap.has_killed(node)
            else f"{node.name} exited with {node.wait_exit()}"
            for node in self.nodes
            if not node.is_running()
        ]

    def _terms(self) -> dict[str, object]:
        return {name: describe(self.nodes[0], name).get("term") for name in self._lasting_queues}

    def _report_round(self, loads: Sequence[Load]) -> None:
        logs, peaks = self._logs, []
        turns, alarms, elections = len(logs.long_turns), logs.alarms, len(logs.elections)
        logs.update()
        for node in self.nodes:
            peak_bytes = node.peak_rss_bytes()
            node.reset_peak()
            self._peak_bytes[node] = max(self._peak_bytes[node], peak_bytes)
            peaks.append(str(peak_bytes // MIB) if peak_bytes else "dead")
        confirmed = "/".join(f"{load.confirmed:,}" for load in loads)
        self._drill.echo(
            f"{INDENT}confirmed {confirmed}, refused {sum(x.refusals.total() for x in loads)}, "
            f"peaks {'/'.join(peaks)} MiB, alarms {logs.alarms - alarms}, elections "
            f"{len(logs.elections) - elections}, slowest confirm {self._steady.update():.2f} s"
        )
        if long_turns := logs.long_turns[turns:]:
            cpu_ms, for_ms, cause = max(long_turns)
            self._drill.echo(f"{INDENT}held up for {for_ms} ms, {cpu_ms} of CPU: {cause}")

    def conclude(self) -> None:
        logs, steady, expect_none = self._logs, self._steady, self._expect_none
        expect_none("no node died", self._deaths())
        expect_none("every alarm cleared and every share emptied", self._unrecovered)
        expect_none("no election after a group's first", logs.elections + self._changed_terms())
        expect_none("no link went down", logs.lost_links)
        expect_none("no node logged an error", logs.errors)
        expect_none(f"the finished rounds kept {self._accounted:,} confirmed messages", self._lost)
        errors = [f"{load.name}: {error}" for load in self._loads for error in load.errors]
        expect_none("every refusal named a limit", errors)
        self._expect_steady_messages()
        waits = [f"{s:.0f} s" for s in steady.confirm_s.values() if s > RECOVERY_TIMEOUT_S]
        expect_none(f"no alarm held up a confirm for over {RECOVERY_TIMEOUT_S} s", waits)
        troubles = steady.troubles + ["their process exited"] * (not steady.is_running())
        expect_none("the well-behaved clients had no nack and no disconnect", troubles)
        self._report_figures()
        if self._drill.failures:
            directory = Path(tempfile.mkdtemp(prefix="leveret-overload-"))
            for node in self.nodes:
                (directory / f"{node.name}.log").write_text(node.log())
            self._drill.echo(f"The nodes' logs are in {directory}.")

    def _changed_terms(self) -> list[str]:
        try:
            terms = self._terms()
        except OSError as error:
            return [f"the terms cannot be read: {error}"]
        return [] if terms == self._first_terms else [f"terms {self._first_terms} became {terms}"]

    def _expect_steady_messages(self) -> None:
        steady = self._steady
        steady.update()
        sent = set(steady.sent)

        def problems() -> list[str]:
            steady.update()
            confirmed = sent.intersection(steady.confirm_s)
            missing = {
                "were never confirmed": sent - confirmed,
                "were confirmed and never consumed": confirmed.difference(steady.end_to_end_s),
            }
            return [f"{len(numbers):,} {what}" for what, numbers in missing.items() if numbers]

        with suppress(ClusterError):
            self._lasting(problems)
        what = f"the well-behaved publisher's {len(sent):,} messages were confirmed and consumed"
        self._expect_none(what, problems())

    def _expect_none(self, what: str, problems: Sequence[str]) -> None:
        lines = [f"{INDENT}  {problem}" for problem in problems[:SHOWN]]
        if len(problems) > SHOWN:
            lines.append(f"{INDENT}  and {len(problems) - SHOWN} more")
        self._drill.expect("\n".join([what, *lines]), not problems)

    def _report_figures(self) -> None:
        lines, steady = [], self._steady
        for what, by_number in (("confirm", steady.confirm_s), ("end to end", steady.end_to_end_s)):
            if len(times_ms := [1000 * seconds for seconds in by_number.values()]) > 1:
                percentiles = quantiles(times_ms, n=100, method="inclusive")
                lines.append(
                    f"well-behaved {what}: p50 {percentiles[49]:.1f} ms, "
                    f"p99 {percentiles[98]:.0f} ms, longest {max(times_ms):.0f} ms"
                )
        for node, peak_bytes in self._peak_bytes.items():
            with suppress(OSError):  # It has died, which was reported.
                metrics = scrape(node)
                lines.append(
                    f"{node.name}: peak {peak_bytes // MIB} MiB, "
                    f"longest turn {1000 * metrics['leveret_longest_turn_seconds']:.0f} ms, most "
                    f"CPU in a turn {1000 * metrics['leveret_longest_turn_cpu_seconds']:.0f} ms"
                )
        lines += [f"held up {cause}" for cause in self._logs.frequent_causes(2 * SHOWN)]
        refusals = sum((load.refusals for load in self._loads), Counter[str]())
        lines += [f"refused {times} times: {reason}" for reason, times in refusals.most_common()]
        lines.append(
            f"{sum(load.nacked for load in self._loads):,} overloading publishes got a nack"
        )
        for line in lines:
            self._drill.echo(INDENT + line)
