// The samples behind the charts. They begin with the node's history, and grow with each refresh.

import { rateOf } from "../core/format.js";

// Each has the step at which the nodes keep their samples for that long.
export const RANGES = [
  { label: "5 min", ageS: 300, stepS: 5 },
  { label: "1 h", ageS: 3600, stepS: 60 },
  { label: "8 h", ageS: 28_800, stepS: 600 },
  { label: "1 day", ageS: 86_400, stepS: 1800 },
];
const LONGEST_SILENCE_MS = 10_000;
const PAST_LASTS_MS = 60_000;

export class History {
  samples = [];
  range; // Of the samples.
  pointedMs = null; // How long before the newest sample the pointer is, while over a chart.
  #pastAt = 0;

  /**
   * Calls `fetch(query)`, with a query that asks for the past if the charts lack it, and records
   * the answer. `depthsOf(answer)` has the counts of messages.
   */
  async load(range, fetch, depthsOf = (answer) => answer) {
    const lacksPast = !this.#isCurrent(range);
    const answer = await fetch(lacksPast ? pastQuery(range) : undefined);
    const [time, depths] = [Date.now(), depthsOf(answer)];
    if (lacksPast) {
      this.samples = pastSamples(depths, answer.message_stats, range.stepS, time);
      [this.range, this.#pastAt] = [range, time];
    } else if (range !== RANGES[0]) {
      this.samples.pop(); // A long range has room for only the newest of the refreshes.
    }
    this.samples = this.samples.filter((sample) => time - sample.time < range.ageS * 1000);
    this.samples.push({
      time,
      ready: depths.messages_ready,
      unacked: depths.messages_unacknowledged,
      publish: rateOf(answer, "publish"),
      deliver: rateOf(answer, "deliver_get"),
      ack: rateOf(answer, "ack"),
    });
    return answer;
  }

  #isCurrent(range) {
    if (range !== this.range) return false;
    if (range !== RANGES[0]) return Date.now() - this.#pastAt < PAST_LASTS_MS;
    return Date.now() - this.samples.at(-1).time < LONGEST_SILENCE_MS;
  }

  /** The sample under the pointer, or else the newest. */
  get shown() {
    const time = this.samples.at(-1).time - (this.pointedMs ?? 0);
    const distance = (sample) => Math.abs(sample.time - time);
    return this.samples.reduce((best, each) => (distance(each) <= distance(best) ? each : best));
  }
}

const pastQuery = ({ ageS, stepS }) => ({
  lengths_age: ageS,
  lengths_incr: stepS,
  msg_rates_age: ageS,
  msg_rates_incr: stepS,
});

/** The node's samples, the oldest first. They end within a step of `now`, whatever its clock. */
function pastSamples(depths, counters, stepS, now) {
  const stepMs = stepS * 1000;
  const byTime = (details) => new Map(details?.samples?.map((s) => [s.timestamp, s.sample]));
  const ready = byTime(depths.messages_ready_details);
  const unacked = byTime(depths.messages_unacknowledged_details);
  const rates = (name) => {
    const totals = byTime(counters?.[`${name}_details`]);
    return (at) =>
      totals.has(at - stepMs) ? (totals.get(at) - totals.get(at - stepMs)) / stepS : undefined;
  };
  const [publish, deliver, ack] = ["publish", "deliver_get", "ack"].map(rates);
  const times = [...byTime(counters?.publish_details).keys()];
  const shift = Math.min(Math.max(times[0], now - stepMs), now - 1) - times[0];
  return times.toReversed().map((at) => ({
    time: at + shift,
    ready: ready.get(at),
    unacked: unacked.get(at),
    publish: publish(at),
    deliver: deliver(at),
    ack: ack(at),
  }));
}
