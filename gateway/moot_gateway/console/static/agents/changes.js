// How one card differs from another, in full and in words.

import { h } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { schemaOf } from "../try/schema.js";

const SCHEMAS = "urn:moot:ext:schemas:v1";
const UNVERIFIED = "urn:moot:ext:unverified:v1";

const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;
const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const inWords = (key) => key.replace(/(?<=[a-z])[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`);
const labelled = (object) =>
  Object.fromEntries(Object.entries(object).map(([key, each]) => [capital(inWords(key)), each]));

export function cardChanges(before, after) {
  const all = changes(outline(before), outline(after), []);
  if (!all.length) return h("p.muted", "Nothing that you can see differs from the card before.");
  return h("dl.changes", all.map(change));
}

/** A card under the names that a reader knows, with each skill's inputs beside the skill. */
function outline(card) {
  // The addresses are the gateway's, and differ only by the version in them.
  const { supportedInterfaces, skills, capabilities, ...rest } = card;
  const { extensions = [], ...abilities } = capabilities;
  const others = extensions.filter(({ uri }) => ![SCHEMAS, UNVERIFIED].includes(uri));
  return Object.fromEntries([
    ...Object.entries(labelled({ ...rest, ...abilities })),
    ["Trust", extensions.some(({ uri }) => uri === UNVERIFIED) ? "Unverified" : "Verified"],
    ...skills.map(({ id, ...skill }) => [
      `Skill ${id}`,
      { ...labelled(skill), ...inputs(schemaOf(card, id)) },
    ]),
    ...others.map(({ uri, ...extension }) => [`Extension ${uri}`, labelled(extension)]),
  ]);
}

function inputs(schema) {
  if (!isObject(schema)) return {};
  const { properties, required, type, ...rules } = schema;
  const needed = Array.isArray(required) ? required : [];
  return Object.fromEntries([
    ...Object.entries(properties ?? {}).map(([name, each]) => [
      `Input ${name}`,
      { ...each, required: needed.includes(name) },
    ]),
    ["Rules for inputs", rules],
  ]);
}

function changes(before, after, where) {
  if (isObject(before) && isObject(after)) {
    const [old, latest] = [before, after].map((each) => new Map(Object.entries(each)));
    const keys = new Set([...latest.keys(), ...old.keys()]);
    return [...keys].flatMap((key) => changes(old.get(key), latest.get(key), [...where, key]));
  }
  return isSame(before, after) ? [] : [{ where, before, after }];
}

function change({ where, before, after }) {
  const fate = before === undefined ? " (new)" : after === undefined ? " (removed)" : "";
  const [old, latest] = sides(before, after);
  return [
    h("dt", where.join(" › "), fate),
    h("dd", old && h("del.verbatim", old), latest && h("ins.verbatim", latest)),
  ];
}

function sides(before, after) {
  if (typeof before === "string" && typeof after === "string") return marked(before, after);
  if (Array.isArray(before) && Array.isArray(after)) {
    const only = (list, other) => list.filter((each) => !other.some((one) => isSame(one, each)));
    const differences = [only(before, after), only(after, before)];
    if (differences.flat().length) return differences.map(written);
  }
  return [before, after].map((each) => each !== undefined && (written(each) || "(empty)"));
}

/** Both texts, each with the words marked that lie between their common start and end. */
function marked(...texts) {
  const [one, other] = texts.map((text) => text.split(/(\s+)/));
  const most = Math.min(one.length, other.length);
  let [start, end] = [0, 0];
  while (start < most && one[start] === other[start]) start += 1;
  while (start + end < most && one.at(-1 - end) === other.at(-1 - end)) end += 1;
  if (!start && !end) return texts;
  return [one, other].map((words) => {
    const part = (from, to) => words.slice(from, to).join("");
    const last = words.length - end;
    return [part(0, start), last > start && h("mark", part(start, last)), part(last)];
  });
}

/** A value as plain text. An object's members take a line each, and deeper ones share theirs. */
function written(value) {
  const members = (object) =>
    Object.entries(object).flatMap(([key, each]) => (inline(each) ? `${key}: ${inline(each)}` : []));
  function inline(each) {
    if (Array.isArray(each)) return each.map(inline).join("; ");
    if (isObject(each)) return members(each).length ? `(${members(each).join(", ")})` : "";
    return typeof each === "boolean" ? (each ? "yes" : "no") : String(each);
  }
  return isObject(value) ? members(value).join("\n") : inline(value);
}
