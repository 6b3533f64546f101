// Line charts of depth and rates. They share a History, so pointing at one reads both.

import { h, svg } from "../core/dom.js";
import { compact, count, moment, rate } from "../core/format.js";
import { RANGES } from "./history.js";
import { button, columns, muted, panel } from "./parts.js";

const GAP_STEPS = 4; // A longer silence is drawn as a gap.

const DEPTHS = { ready: "Ready", unacked: "Unacked" };
const RATES = { publish: "Publish", deliver: "Deliver", ack: "Ack" };

export function trafficCharts(app, history, { depths = DEPTHS, rates = RATES } = {}) {
  const choose = (range) =>
    button(range.label, () => app.setRange(range), { "aria-pressed": `${range === app.range}` });
  return [
    h("div", { class: "ranges", role: "group", "aria-label": "Time range" }, RANGES.map(choose)),
    columns(chart(app, history, "Depth", depths, count), chart(app, history, "Rates", rates, rate)),
  ];
}

function chart(app, history, title, labels, format) {
  const { samples, shown, range } = history;
  const fields = Object.keys(labels);
  const newest = samples.at(-1).time;
  const spanMs = range.ageS * 1000;
  const gapMs = GAP_STEPS * range.stepS * 1000;
  const top = roundUp(Math.max(...samples.flatMap((each) => fields.map((f) => each[f] ?? 0))));
  const x = (time) => (100 * (1 - (newest - time) / spanMs)).toFixed(2);
  const y = (value) => (100 * (1 - value / top)).toFixed(2);
  const point = (ms) => {
    history.pointedMs = ms;
    app.draw();
  };
  const isPointed = history.pointedMs !== null;
  const plot = svg(
    "svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title} over the last ${range.label}`,
      onpointermove: (event) => point(spanMs * shareFromRight(event)),
      onpointerleave: () => point(null),
    },
    svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
    fields.map((field, index) => series(runsOf(samples, field, gapMs, x, y), index)).reverse(),
    isPointed && svg("path", { class: "cursor", d: `M${x(shown.time)} 0V100` }),
  );
  const scale = (kind, marks) =>
    h(
      "div",
      { class: kind },
      marks.map((mark) => muted(mark)),
    );
  const end = isPointed ? moment(shown.time) : "now";
  const figure = h(
    "div",
    { class: "chart" },
    scale("y", [top, top / 2, 0].map(compact)),
    plot,
    scale("x", [`${range.label} ago`, end]),
  );
  const key = (field, index) =>
    h("span", { class: `key series-${index}` }, muted(labels[field]), format(shown[field]));
  return panel(title, figure, fields.map(key));
}

function shareFromRight({ currentTarget, clientX }) {
  const box = currentTarget.getBoundingClientRect();
  return (box.right - clientX) / box.width;
}

/** A top of the scale whose half is a round number too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return power * [2, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** Unbroken stretches of a series, as lists of points. */
function runsOf(samples, field, gapMs, x, y) {
  const runs = [[]];
  samples.forEach((sample, index) => {
    const isKnown = sample[field] !== undefined;
    if (!isKnown || sample.time - samples[index - 1]?.time > gapMs) runs.push([]);
    if (isKnown) runs.at(-1).push([x(sample.time), y(sample[field])]);
  });
  return runs.filter((run) => run.length > 0);
}

function series(runs, index) {
  const line = (run) => `M${run[0]}L${run.join(" ")}`; // A lone point is drawn as a dot.
  const area = (run) => `${line(run)}V100H${run[0][0]}Z`;
  return svg(
    "g",
    { class: `series-${index}` },
    index === 0 && svg("path", { class: "area", d: runs.map(area).join("") }),
    svg("path", { class: "line", d: runs.map(line).join("") }),
  );
}
