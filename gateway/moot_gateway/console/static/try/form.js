// A form from a JSON Schema, which shows each mistake at its field. It knows nothing of the page
// that it is on. What has no plain control is typed as JSON.

import { fill, h } from "../lib/dom.js";
import { parseJson } from "../lib/json.js";
import { MISSING, mistakeIn, readRefusal } from "./mistakes.js";
import { choicesOf, fieldsOf, resolve, shown } from "./schema.js";

const DEEPEST = 2; // Objects within this many others are typed as JSON.
const UNREADABLE = new Map([
  ["date", "Enter a whole date that exists."],
  ["number", "Enter a number."],
]);
let made = 0;

/**
 * Gives null for a schema with nothing to fill in. Otherwise the form has:
 * - `element`, to put in a <form novalidate>;
 * - `read(strict)`, which gives `{ value }`, or null after marking the mistakes. Unless it is strict,
 *   required fields may be empty. If nothing is filled in, `isBlank` is also set;
 * - `refuse(message)`, which puts an agent's refusal at its field, and says whether it could;
 * - `entries()` and `enter(entries)`, which save and restore what is typed. `enter()` clears it;
 * - `focus()`.
 */
export function schemaForm(schema) {
  if (!schema) return null;
  const rules = resolve(schema, schema);
  const isWhole = rules.type ? rules.type !== "object" : Boolean(choicesOf(rules));
  const top = isWhole
    ? leaf({ ...rules, name: "answer", isRequired: true }, [])
    : group(fieldsOf(rules), []);
  const { leaves } = top;
  if (!leaves.length) return null;

  function read(strict = true) {
    const value = top.read(strict);
    const wrong = leaves.find((each) => each.input.ariaInvalid === "true");
    wrong?.focus();
    return wrong ? null : { value, isBlank: leaves.every((each) => each.isBlank()) };
  }

  function refuse(message) {
    const { steps, words } = readRefusal(message) ?? {};
    const at = steps && leaves.find(({ path }) => path.every((step, n) => step === steps[n]));
    if (!at) return false;
    const within = steps.slice(at.path.length).map((s) => (/^\d+$/.test(s) ? `Item ${+s + 1}` : s));
    at.mark([...within, words].join(": "));
    at.focus();
    return true;
  }

  return {
    element: h(".fields", top.elements),
    read,
    refuse,
    entries: () => Object.fromEntries(leaves.map((each) => [each.path, each.input.value])),
    enter(entries = {}) {
      for (const { input, path, mark } of leaves) {
        input.value = Object.hasOwn(entries, path) ? entries[path] : "";
        mark("");
      }
    },
    focus: () => leaves[0].input.focus({ preventScroll: true }),
  };
}

function group(fields, path) {
  const members = fields.map((field) => {
    const [inner, within] = [fieldsOf(field), [...path, field.name]];
    const isGroup = field.type === "object" && inner.length && path.length < DEEPEST;
    if (!isGroup) return { field, ...leaf(field, within) };
    const nested = group(inner, within);
    const box = h("fieldset", h("legend", caption(field)), h(".fields", nested.elements));
    return { field, ...nested, elements: box };
  });

  function read(strict) {
    const values = members.flatMap(({ field, leaves, read }) => {
      const isBlank = leaves.every((each) => each.isBlank());
      const isWanted = !isBlank || (strict && field.isRequired);
      const value = read(isWanted);
      return isWanted ? [[field.name, value]] : [];
    });
    return Object.fromEntries(values);
  }

  const elements = members.map((each) => each.elements);
  return { elements, leaves: members.flatMap((each) => each.leaves), read };
}

function leaf(field, path) {
  const { input, value } = control(field);
  const id = `field-${(made += 1)}`;
  const mistake = h("p.mistake.bad.toned.small", { id: `${id}-mistake` });
  const about = typeof field.description === "string" && field.description;
  const hint = about && h("span.muted.small.hint", { id: `${id}-hint`, title: about }, about);
  Object.assign(input, { id, ariaRequired: field.isRequired });
  input.setAttribute("aria-describedby", `${id}-mistake ${id}-hint`);
  input.addEventListener("input", () => mark(""));
  const element = h(".field", h("label", { for: id }, caption(field)), input, mistake, hint);
  const isBlank = () => input.value === "" && !input.validity.badInput;

  function mark(words) {
    input.ariaInvalid = Boolean(words);
    fill(mistake, words);
  }

  function read(isWanted) {
    if (isBlank()) return mark(isWanted ? MISSING : "");
    if (input.validity.badInput) return mark(UNREADABLE.get(input.type));
    try {
      const given = value(input.value);
      mark(mistakeIn(given, field));
      return given;
    } catch {
      return mark('Write this as JSON, such as [1, 2] or {"size": 2}, with text in double quotes.');
    }
  }

  function focus() {
    input.focus({ preventScroll: true });
    element.scrollIntoView({ block: "nearest" });
  }

  return { elements: element, leaves: [{ input, path, isBlank, mark, focus }], read };
}

const caption = ({ name, isRequired }) => [name, !isRequired && h("span.muted", " optional")];

function control(field) {
  const usual = field.default == null ? "" : shown(field.default);
  const choices = choicesOf(field) ?? (field.type === "boolean" && [true, false]);
  if (choices) {
    const options = choices.map((choice, n) => h("option", { value: n }, shown(choice)));
    const none = h("option", { value: "" }, usual && `${usual} (default)`);
    return { input: h("select", none, options), value: (n) => choices[n] };
  }
  if (field.type === "integer" || field.type === "number") {
    const input = h("input", { type: "number", step: "any", placeholder: usual });
    return { input, value: (text) => (/^-?[1-9]\d*$/.test(text) ? parseJson(text) : Number(text)) };
  }
  if (field.type === "string" && field.format === "date") {
    return { input: h("input", { type: "date", max: "9999-12-31" }), value: String };
  }
  if (field.type === "string") {
    return { input: h("textarea", { rows: 1, placeholder: usual }), value: String };
  }
  // In these, Enter starts a line and does not send.
  const area = (placeholder) => h("textarea.lines", { rows: 1, placeholder });
  if (field.type === "array" && resolve(field.items, field.root).type === "string") {
    return { input: area("One to a line"), value: (text) => text.split("\n").filter(Boolean) };
  }
  return { input: area(usual || "JSON"), value: parseJson };
}
