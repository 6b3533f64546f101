// JSON that keeps 64-bit integers exact, and the types that a user can give to a typed value.

const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?$/i;
const INTEGER = /^-?\d+$/;

export function parse(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) => {
    const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
    return isRounded ? JSON.rawJSON(source) : value;
  });
}

function readNumber(text) {
  if (!NUMBER.test(text)) throw new Error("is not a number");
  const isInteger = INTEGER.test(text);
  const fits = isInteger ? BigInt.asIntN(64, BigInt(text)) === BigInt(text) : isFinite(text);
  if (!fits) throw new Error("is too large for a 64-bit number");
  if (JSON.rawJSON) return JSON.rawJSON(text);
  if (isInteger && !Number.isSafeInteger(Number(text))) {
    throw new Error("is a number that this browser would round");
  }
  return Number(text);
}

function readBoolean(text) {
  if (text !== "true" && text !== "false") throw new Error("is neither true nor false");
  return text === "true";
}

function readJson(text) {
  try {
    return JSON.parse(text, (_, value, context) =>
      typeof value === "number" && context ? readNumber(context.source) : value,
    );
  } catch (error) {
    throw error instanceof SyntaxError ? new Error("is not JSON") : error;
  }
}

/** By type, what turns typed text into a value. An error's message follows the text itself. */
export const READERS = {
  text: (text) => text,
  number: (text) => readNumber(text.trim()),
  boolean: (text) => readBoolean(text.trim()),
  JSON: readJson,
};

/** The type and the text from which `READERS` makes this value again. */
export function toTyped(value) {
  if (typeof value === "string") return ["text", value];
  const type = value?.rawJSON ? "number" : typeof value;
  return [type in READERS ? type : "JSON", JSON.stringify(value)];
}

/** Text gets quotes if it could be taken for another type, or if its ends would not show. */
export function shown(value) {
  const isPlain = typeof value === "string" && value === value.trim() && !looksLikeJson(value);
  return (isPlain && value) || JSON.stringify(value);
}

function looksLikeJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
