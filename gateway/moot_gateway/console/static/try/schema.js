// A form from a skill's JSON Schema. What has no plain control is typed as JSON.

import { h } from "../lib/dom.js";
import { parseJson } from "../lib/json.js";

const SCHEMAS = "urn:moot:ext:schemas:v1";
const MOST_FIELDS = 100;

export function schemaOf(card, skill) {
  return card?.capabilities.extensions?.find((each) => each.uri === SCHEMAS)?.params?.[skill];
}

/** A card may hold anything where a schema should be, so nothing is taken on trust. */
export function fieldsOf(schema) {
  const required = Array.isArray(schema?.required) ? schema.required : [];
  return Object.entries(schema?.properties ?? {})
    .slice(0, MOST_FIELDS)
    .map(([name, rules]) => ({
      ...resolve(rules, schema),
      name,
      required: required.includes(name),
    }));
}

/** Follows a local reference, and takes "this or null" for "this". */
function resolve(rules, root, depth = 0) {
  const { $ref, anyOf, ...own } = rules ?? {};
  const real = Array.isArray(anyOf) ? anyOf.filter((each) => each?.type !== "null") : [];
  const steps = typeof $ref === "string" && $ref.startsWith("#/") && $ref.split("/").slice(1);
  const other = steps ? steps.reduce((at, step) => at?.[step], root) : real.length === 1 && real[0];
  if (Array.isArray(own.type)) own.type = own.type.filter((each) => each !== "null").join();
  return other && depth < 8 ? { ...resolve(other, root, depth + 1), ...own } : own;
}

/** `read(strict)` gives the values, or null after pointing at a mistake. */
export function schemaForm(schema) {
  const fields = fieldsOf(schema).map((field) => ({ field, ...control(field) }));
  if (!fields.length) return null;

  function read(strict) {
    const values = [];
    for (const { field, input, value } of fields) {
      input.setCustomValidity("");
      input.required = strict && field.required;
      try {
        if (input.value !== "") values.push([field.name, value(input.value)]);
      } catch {
        input.setCustomValidity("This must be JSON");
      }
      if (!input.reportValidity()) return null;
    }
    return Object.fromEntries(values);
  }

  return { element: h(".fields", fields.map(labelled)), read };
}

function labelled({ field, input }) {
  const about = typeof field.description === "string" && field.description;
  return h(
    "label.field",
    h("span", field.name, !field.required && h("span.muted", " optional")),
    input,
    about && h("span.muted.small.hint", { title: about }, about),
  );
}

function control(field) {
  const usual = field.default == null ? "" : shown(field.default);
  const choices = field.type === "boolean" ? [true, false] : (field.enum ?? constants(field.oneOf));
  if (Array.isArray(choices)) {
    const options = choices.map((choice, n) => h("option", { value: n }, shown(choice)));
    const none = h("option", { value: "" }, usual && `${usual} (default)`);
    return { input: h("select", none, options), value: (n) => choices[n] };
  }
  if (field.type === "integer" || field.type === "number") {
    const bound = (value) => (typeof value === "number" ? value : null);
    const limits = { min: bound(field.minimum), max: bound(field.maximum) };
    const step = field.type === "integer" ? 1 : "any";
    const input = h("input", { type: "number", step, placeholder: usual, ...limits });
    return { input, value: (text) => (/^-?[1-9]\d*$/.test(text) ? parseJson(text) : Number(text)) };
  }
  if (field.type === "string") {
    return { input: h("textarea", { rows: 1, placeholder: usual }), value: String };
  }
  // In these, Enter starts a line and does not send.
  const area = (placeholder) => h("textarea.lines", { rows: 1, placeholder });
  if (field.type === "array" && field.items?.type === "string") {
    return { input: area("One to a line"), value: (text) => text.split("\n").filter(Boolean) };
  }
  return { input: area(usual || "JSON"), value: parseJson };
}

function constants(options) {
  const all = Array.isArray(options) && options.every((each) => each?.const !== undefined);
  return all && options.map((each) => each.const);
}

const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
