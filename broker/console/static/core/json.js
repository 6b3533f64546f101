// JSON that keeps 64-bit integers exact, where the browser can.

export function parse(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) => {
    const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
    return isRounded ? JSON.rawJSON(source) : value;
  });
}

/** What the user typed: 5 is a number, true a boolean, and whatever is not JSON is text. */
export function fromTyped(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

export function toTyped(value) {
  return typeof value === "string" && fromTyped(value) === value ? value : JSON.stringify(value);
}
