// The samples behind the charts. They begin with the node's history, and grow with each refresh.

import { rateOf } from "../core/format.js";

export const KEPT_MS = 5 * 60_000;
const STEP_S = 5;
const AGE_S = KEPT_MS / 1000;
const PAST = {
  lengths_age: AGE_S,
  lengths_incr: STEP_S,
  msg_rates_age: AGE_S,
  msg_rates_incr: STEP_S,
};

export class History {
  samples = [];
  pointedMs = null; // How long before the newest sample the pointer is, while over a chart.

  /** The query that asks for the past too, if the charts lack it. */
  get query() {
    const isCurrent = Date.now() - this.samples.at(-1)?.time < 2 * STEP_S * 1000;
    return isCurrent ? undefined : PAST;
  }

  /** `depths` has the counts of messages, and `traffic` has message_stats. */
  record(depths, traffic) {
    const time = Date.now();
    if (traffic.message_stats?.publish_details?.samples) {
      this.samples = pastSamples(depths, traffic.message_stats, time);
    }
    this.samples = this.samples.filter((sample) => time - sample.time < KEPT_MS);
    this.samples.push({
      time,
      ready: depths.messages_ready,
      unacked: depths.messages_unacknowledged,
      publish: rateOf(traffic, "publish"),
      deliver: rateOf(traffic, "deliver_get"),
      ack: rateOf(traffic, "ack"),
    });
  }

  /** The sample under the pointer, or else the newest. */
  get shown() {
    const time = this.samples.at(-1).time - (this.pointedMs ?? 0);
    const distance = (sample) => Math.abs(sample.time - time);
    return this.samples.reduce((best, each) => (distance(each) <= distance(best) ? each : best));
  }
}

/** The node's samples, the oldest first. They end a step before `now`, whatever its clock says. */
function pastSamples(depths, counters, now) {
  const byTime = (details) => new Map(details.samples.map((each) => [each.timestamp, each.sample]));
  const ready = byTime(depths.messages_ready_details);
  const unacked = byTime(depths.messages_unacknowledged_details);
  const rates = (name) => {
    const totals = byTime(counters[`${name}_details`]);
    return (at) => (totals.get(at) - totals.get(at - STEP_S * 1000)) / STEP_S;
  };
  const [publish, deliver, ack] = ["publish", "deliver_get", "ack"].map(rates);
  const times = counters.publish_details.samples.map((each) => each.timestamp).slice(0, -1);
  return times.toReversed().map((at) => ({
    time: now - STEP_S * 1000 - (times[0] - at),
    ready: ready.get(at),
    unacked: unacked.get(at),
    publish: publish(at),
    deliver: deliver(at),
    ack: ack(at),
  }));
}
