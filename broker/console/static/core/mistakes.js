// Warnings about typed text that is valid, and probably not what was meant.

const INVISIBLE = /[\p{Cc}\p{Cf}]|[^\S ]/u;

/** A client has to spell a name exactly as it is stored. */
export function nameWarnings(text, noun = "name") {
  const [invisible] = text.match(INVISIBLE) ?? [];
  const code = invisible?.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return [
    text.startsWith(" ") && `The ${noun} "${text}" begins with a space.`,
    text.endsWith(" ") && `The ${noun} "${text}" ends with a space.`,
    invisible && `The ${noun} "${text}" has the invisible character U+${code}.`,
  ];
}

export const keyWarnings = (table) => Object.keys(table).map((key) => nameWarnings(key, "key"));

/** A pattern is searched for anywhere in a name. */
export function patternWarning(label, pattern) {
  const isDeliberate = pattern === "" || /^(\^|\\A|\.[*+]|\(\^|\(\?)/.test(pattern);
  return (
    !isDeliberate &&
    `${label}: ${pattern} also matches in the middle of a name. Begin it with ^ to prevent that.`
  );
}
