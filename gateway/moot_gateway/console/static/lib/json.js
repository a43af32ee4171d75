/** Like JSON.parse, but an integer too large for a double is written out again as it came. */
export function parseJson(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (key, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );
}

/** JSON, or a name, with escapes for characters that cannot be seen or that act on a terminal. */
export function visible(text) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/(?!\n)[\p{C}\u2028\u2029]/gu, (found) =>
    found.split("").map(escape).join(""),
  );
}

export const pretty = (value) => JSON.stringify(value, null, 2) ?? "";
