// Reads a JSON Schema. A card may hold anything where one should be, so nothing is taken on trust.

const SCHEMAS = "urn:moot:ext:schemas:v1";
const MOST_FIELDS = 100;
const DEEPEST = 8;

export function schemaOf(card, skill) {
  return card?.capabilities.extensions?.find((each) => each.uri === SCHEMAS)?.params?.[skill];
}

/** The rules of an object's properties, each with its `name` and whether it `isRequired`. */
export function fieldsOf(schema) {
  const { properties, required, root } = resolve(schema, schema?.root ?? schema);
  const needed = Array.isArray(required) ? required : [];
  return [...new Set([...Object.keys(properties ?? {}), ...needed])]
    .slice(0, MOST_FIELDS)
    .map((name) => ({
      ...resolve(properties?.[name], root),
      name,
      isRequired: needed.includes(name),
    }));
}

/**
 * Follows a local reference, and takes "this or null" for "this". The result's `root` is the schema
 * that references within it point into.
 */
export function resolve(rules, outer, depth = 0) {
  const root = rules?.$id ? rules : outer;
  const { $ref, anyOf, ...own } = rules ?? {};
  const real = Array.isArray(anyOf) ? anyOf.filter((each) => each?.type !== "null") : [];
  const steps = typeof $ref === "string" && $ref.startsWith("#/") && $ref.split("/").slice(1);
  const other = steps ? steps.reduce((at, step) => at?.[step], root) : real.length === 1 && real[0];
  const kinds = Array.isArray(own.type) ? own.type : [];
  if (kinds.includes("null") || real.length < anyOf?.length) own.isNullable = true;
  if (kinds.length) own.type = kinds.filter((each) => each !== "null").join();
  if (!other || depth >= DEEPEST) return { ...own, root };
  const inner = resolve(other, root, depth + 1);
  return { ...inner, ...own, root: inner.root };
}

/** The only values that the rules allow, if they list them. */
export function choicesOf({ enum: listed, oneOf, const: only }) {
  if (Array.isArray(listed)) return listed;
  if (only !== undefined) return [only];
  const all = Array.isArray(oneOf) && oneOf.every((each) => each?.const !== undefined);
  return all ? oneOf.map((each) => each.const) : null;
}

export const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
