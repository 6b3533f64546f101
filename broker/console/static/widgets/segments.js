// A stream from its oldest offset to its newest: the segments, and where each consumer is.

import { h, svg } from "../core/dom.js";
import { bytes, count, moment, plural } from "../core/format.js";
import { empty, muted, panel, state, tag } from "./parts.js";
import { numberColumn, table, textColumn } from "./table.js";

const BAR_PX = 26;
const LABEL_PX = 17;
const MAX_MARKERS = 6; // The consumers furthest behind. The table has the others too.
const MAX_BARS = 100; // Beyond this, neighbours are drawn as one.

export function streamPanels(stream, segments, consumers) {
  const first = segments[0]?.first_offset ?? stream.first_offset;
  const end = segments.at(-1)?.next_offset ?? stream.next_offset;
  const percent = (offset) => (100 * Math.max(0, offset - first)) / Math.max(1, end - first);
  const readers = consumers
    .map((consumer) => ({ ...consumer, at: percent(end - consumer.offset_lag) }))
    .sort((one, other) => one.at - other.at);
  const total = stream.segments ?? segments.length;
  const part = total > segments.length ? `the newest ${count(segments.length)} of ` : "";
  const summary = muted(`${part}${plural(total, "segment")}, ${bytes(stream.message_bytes)}`);
  const drawing = h(
    "div",
    { class: "segments" },
    h("p", {}, muted(`offset ${count(first)}`), muted(count(end - 1))),
    strip(segments, readers.slice(0, MAX_MARKERS), percent),
  );
  return [
    panel("Segments", segments.length > 0 ? drawing : empty("There are none to show."), summary),
    panel(
      "Positions",
      positions(readers.sort((a, b) => a.consumer_tag.localeCompare(b.consumer_tag))),
    ),
  ];
}

function strip(segments, readers, percent) {
  const size = Math.ceil(segments.length / MAX_BARS);
  const groups = [...Map.groupBy(segments, (_, index) => Math.floor(index / size)).values()];
  const height = BAR_PX + 6 + LABEL_PX * readers.length;
  const bars = groups.map((group) => bar(group, percent));
  const label = "Segments by offset, with consumers' positions";
  return svg("svg", { height, role: "img", "aria-label": label }, bars, readers.map(marker));
}

function bar(group, percent) {
  const [oldest, newest] = [group[0], group.at(-1)];
  const sum = (field) => group.reduce((total, segment) => total + segment[field], 0);
  const [left, right] = [percent(oldest.first_offset), percent(newest.next_offset)];
  const about = [
    `Offsets ${count(oldest.first_offset)} to ${count(newest.next_offset - 1)}`,
    `${plural(sum("messages"), "message")}, ${bytes(sum("bytes"))}`,
    newest.active ? "Being written" : `Last written ${moment(newest.last_timestamp_ms)}`,
  ];
  const shape = { x: `${left}%`, width: `${right - left}%`, height: BAR_PX, rx: 3 };
  return svg(
    "rect",
    { ...shape, class: newest.active && "active" },
    svg("title", {}, about.join("\n")),
  );
}

function marker({ at, active, consumer_tag: name }, index) {
  const [x, y] = [`${at}%`, BAR_PX + LABEL_PX * (index + 1)];
  const side = at > 50 ? { "text-anchor": "end", dx: -5 } : { dx: 5 };
  return svg(
    "g",
    { class: !active && "offline" },
    svg("line", { x1: x, x2: x, y1: 0, y2: y + 2 }),
    svg("text", { x, y, ...side }, name.length > 24 ? `${name.slice(0, 23)}…` : name),
  );
}

function positions(readers) {
  const where = ({ active, node }) =>
    active ? state("good", `on ${node}`) : state("idle", "offline");
  const track = ({ at }) =>
    svg("svg", { class: "track" }, svg("rect", { width: `${at}%`, height: "100%" }));
  const columns = [
    textColumn("Consumer", "consumer_tag"),
    { label: "State", cell: (reader) => [where(reader), " ", reader.tracked && tag("tracked")] },
    { label: "Progress", cell: track },
    numberColumn("Offset", "offset"),
    numberColumn("Lag", "offset_lag"),
    numberColumn("Unacked", "messages_unacknowledged"),
  ];
  return table(columns, readers, { none: "Nobody reads this stream.", key: (r) => r.consumer_tag });
}
