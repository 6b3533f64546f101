// Figures as text. One that is unknown is a dash, never a zero.

export const UNKNOWN = "–";

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIME_UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
];

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

const ifKnown = (format) => (value) =>
  value === undefined || value === null ? UNKNOWN : format(Number(value.rawJSON ?? value));
const rounded = (value) => (Math.abs(value) < 10 ? tenths : whole).format(value);

export const count = ifKnown(whole.format);
export const compact = ifKnown(short.format);
export const rate = ifKnown((value) => `${rounded(value)}/s`);
export const moment = ifKnown((ms) => new Date(ms).toLocaleString("sv")); // As in ISO 8601.

export const bytes = ifKnown((value) => {
  const power = Math.floor(Math.log2(Math.max(value, 1)) / 10);
  return `${rounded(value / 1024 ** power)} ${BYTE_UNITS[power]}`;
});

export const duration = ifKnown((ms) => {
  const [unit, seconds] = TIME_UNITS.find(([, size]) => ms >= size * 1000) ?? ["s", 1];
  return `${Math.floor(ms / 1000 / seconds)} ${unit}`;
});

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Names the first `most` of `total` things, and counts the rest. Each is text or an element. */
export function listedParts(things, { most = 10, total = things.length } = {}) {
  const first = things.slice(0, most);
  const all = total > first.length ? [...first, `${count(total - first.length)} more`] : first;
  const before = (index) => (index === all.length - 1 ? " and " : ", ");
  return all.flatMap((each, index) => (index > 0 ? [before(index), each] : [each]));
}

export const listed = (names, limits) => listedParts(names, limits).join("");
export const address = (host, port) =>
  host?.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
export const exchangeName = (name) => name || "(default)";
export const rateOf = (object, counter) => object.message_stats?.[`${counter}_details`]?.rate;
