// Says in plain words why a value does not fit its schema. The agent has the last word, so what is
// not known to be wrong passes.

import { capital, count } from "../lib/format.js";
import { choicesOf, fieldsOf, resolve, shown } from "./schema.js";

export const MISSING = "Fill this in.";
const DATE = "Enter a date that exists, such as 2030-05-17.";
const MOMENT = "Enter a date and a time, such as 2030-05-17T19:30:00Z.";
const TIME = "Enter a time, such as 19:30:00.";
const UUID = "Enter a UUID, such as 123e4567-e89b-12d3-a456-426614174000.";

const isObject = (value) => value?.constructor === Object;
const TYPES = new Map([
  ["string", [(value) => typeof value === "string", "Enter text."]],
  ["integer", [Number.isInteger, "Enter a whole number."]],
  ["number", [Number.isFinite, "Enter a number."]],
  ["boolean", [(value) => typeof value === "boolean", "Enter true or false."]],
  ["array", [Array.isArray, "Enter a list, such as [1, 2]."]],
  ["object", [isObject, 'Enter names and values, such as {"size": 2}.']],
]);
const isDate = (text) => new Date(`${text}T00:00:00Z`).toJSON()?.startsWith(`${text}T`);
const FORMATS = new Map([
  ["date", [isDate, DATE]],
  ["date-time", [(text) => isDate(text.slice(0, 10)) && /^.{11}\d\d:\d\d/.test(text), MOMENT]],
  ["time", [(text) => /^([01]\d|2[0-3]):[0-5]\d/.test(text), TIME]],
  ["email", [(text) => /.@./.test(text), "Enter an email address, such as name@example.org."]],
  ["uri", [(text) => URL.canParse(text), "Enter a whole address, such as https://example.org."]],
  ["uuid", [(text) => /^[\da-f]{32}$/i.test(text.replaceAll("-", "")), UUID]],
]);
// Each is a keyword, whether a measure keeps to its limit, and the words if it does not.
const [atLeast, atMost] = [(n, limit) => n >= limit, (n, limit) => n <= limit];
const NUMBER_LIMITS = [
  ["minimum", atLeast, (n) => `Enter ${n} or more.`],
  ["maximum", atMost, (n) => `Enter ${n} or less.`],
  ["exclusiveMinimum", (n, limit) => n > limit, (n) => `Enter more than ${n}.`],
  ["exclusiveMaximum", (n, limit) => n < limit, (n) => `Enter less than ${n}.`],
  ["multipleOf", isMultiple, (n) => `Enter a multiple of ${n}.`],
];
const TEXT_LIMITS = [
  ["minLength", atLeast, (n) => `Use at least ${count(n, "character")}.`],
  ["maxLength", atMost, (n) => `Use at most ${count(n, "character")}.`],
];
const LIST_LIMITS = [
  ["minItems", atLeast, (n) => `Give at least ${count(n, "item")}.`],
  ["maxItems", atMost, (n) => `Give at most ${count(n, "item")}.`],
];

/** The first thing that is wrong with a value, or "". `rules` are as `resolve` gives them. */
export function mistakeIn(given, rules) {
  const value = JSON.isRawJSON?.(given) ? Number(given.rawJSON) : given;
  if (value === null && rules.isNullable) return "";
  const choices = choicesOf(rules);
  if (choices && !choices.some((each) => JSON.stringify(each) === JSON.stringify(given))) {
    return `Choose one of ${choices.map(shown).join(", ")}.`;
  }
  const wrongType = failed(TYPES.get(rules.type), value);
  if (wrongType) return wrongType;
  if (typeof value === "number") return beyond(NUMBER_LIMITS, value, rules);
  if (typeof value === "string") return inText(value, rules);
  if (Array.isArray(value)) return inList(value, rules);
  return isObject(value) ? inObject(value, rules) : "";
}

const failed = ([fits, words] = [], value) => (fits && !fits(value) ? words : "");

function isMultiple(n, step) {
  return !step || Math.abs(n / step - Math.round(n / step)) < 1e-9;
}

function beyond(limits, measure, rules) {
  const broken = limits.find(
    ([key, keeps]) => typeof rules[key] === "number" && !keeps(measure, rules[key]),
  );
  return broken ? broken[2](rules[broken[0]]) : "";
}

function inText(text, rules) {
  const example = Array.isArray(rules.examples) && rules.examples[0];
  const form = example ? `, such as ${shown(example)}.` : `: ${rules.pattern}`;
  return (
    beyond(TEXT_LIMITS, [...text].length, rules) ||
    failed(FORMATS.get(rules.format), text) ||
    (matches(text, rules.pattern) ? "" : `Write this in the expected form${form}`)
  );
}

function matches(text, pattern) {
  // Beyond ASCII, Python's patterns and the browser's disagree.
  if (typeof pattern !== "string" || /[^\0-\x7f]/.test(text)) return true;
  try {
    return new RegExp(pattern, "u").test(text);
  } catch {
    return true;
  }
}

function inList(items, rules) {
  const repeats = rules.uniqueItems && new Set(items.map(shown)).size < items.length;
  if (repeats) return "Give each item only once.";
  for (const [n, item] of items.entries()) {
    const mistake = mistakeIn(item, resolve(rules.prefixItems?.[n] ?? rules.items, rules.root));
    if (mistake) return `Item ${n + 1}: ${mistake}`;
  }
  return beyond(LIST_LIMITS, items.length, rules);
}

function inObject(values, rules) {
  const fields = fieldsOf(rules);
  const absent = fields.find((each) => each.isRequired && !Object.hasOwn(values, each.name));
  if (absent) return `Add “${absent.name}”.`;
  for (const [name, value] of Object.entries(values)) {
    const field = fields.find((each) => each.name === name);
    if (!field && rules.patternProperties) continue;
    if (!field && rules.additionalProperties === false) return `Leave out “${name}”.`;
    const mistake = mistakeIn(value, field ?? resolve(rules.additionalProperties, rules.root));
    if (mistake) return `${name}: ${mistake}`;
  }
  return "";
}

const COMPLAINTS = [
  [/required|missing/i, MISSING],
  [/RFC3339 encoded datetime|valid datetime|timezone/i, MOMENT],
  [/RFC3339 encoded date|valid date/i, DATE],
  [/RFC3339 encoded time|valid time/i, TIME],
  [/ISO8601 duration/i, "Enter a length of time, such as PT90M for 90 minutes."],
  [/invalid UUID/i, UUID],
  [/invalid decimal/i, "Enter a number."],
  [/matching regex|does not match|match pattern/i, "Write this in the expected form."],
];

/** The `steps` to the value that an agent refused and the reason in `words`, if it named one. */
export function readRefusal(message) {
  const found = message.match(/(?:: data|: \$)((?:\.[^.[:]+|\[[^\]]*\])*): (.*)/s);
  if (!found) return null;
  const reason = found[2].replace(/ \(sent to [^)]*\)$|^value error, |`/gi, "").replace(/\.$/, "");
  const words = COMPLAINTS.find(([sign]) => sign.test(reason))?.[1] ?? `${capital(reason)}.`;
  return { steps: found[1].match(/[^.[\]']+/g) ?? [], words };
}
