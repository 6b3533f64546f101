// The samples behind the charts. Nodes keep no history, so it begins when a page is opened.

import { rateOf } from "../core/format.js";

export const KEPT_MS = 5 * 60_000;

export class History {
  samples = [];
  pointedMs = null; // How long before the newest sample the pointer is, while over a chart.

  /** `depths` has the counts of messages, and `traffic` has message_stats. */
  record(depths, traffic) {
    const time = Date.now();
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
