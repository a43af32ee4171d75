import { keepFresh } from "./issuer.js";
import { parseJson } from "./json.js";
import { session } from "./session.js";

/** The gateway's address, with whatever prefix it is served under. */
export const GATEWAY = new URL("../../../", import.meta.url);
const TIMEOUT = 30_000;

export class ApiError extends Error {
  /** `status` is 0 when no answer came. `details` are the answer's google.rpc details. */
  constructor(message, status, details) {
    super(message);
    const { reason, fieldViolations } = Object.assign({}, ...[details].flat());
    this.status = status;
    this.reason = reason;
    this.field = fieldViolations?.[0].field;
  }

  get passing() {
    return [0, 429, 502, 503, 504].includes(this.status);
  }
}

/** path`agents/${name}`: each value is escaped. */
export function path(strings, ...values) {
  return String.raw(strings, ...values.map(encodeURIComponent));
}

export function queryString(values = {}) {
  const text = new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

/** `crypto.randomUUID` is missing over plain HTTP. */
export const newId = () =>
  [...crypto.getRandomValues(new Uint32Array(4))]
    .map((n) => n.toString(16).padStart(8, "0"))
    .join("");

export async function get(address, query, signal) {
  const late = AbortSignal.timeout(TIMEOUT);
  const options = { signal: signal ? AbortSignal.any([signal, late]) : late };
  return read(await request(address + queryString(query), options));
}

export async function post(address, body = {}) {
  return read(await request(address, { method: "POST", body: JSON.stringify(body) }));
}

export async function remove(address) {
  return read(await request(address, { method: "DELETE" }));
}

/** Send a file as a stream, and give the part that links to it. */
export async function upload(address, file) {
  const headers = { "content-type": file.type || "application/octet-stream" };
  const options = { method: "POST", body: file, headers };
  return read(await request(address + queryString({ name: file.name }), options));
}

/** Throw unless a GET of the address would succeed. */
export async function check(address) {
  await request(address, { headers: { range: "bytes=0-0" } });
}

/** The events of a Server-Sent Events answer. */
export async function* stream(address, body, signal) {
  const response = await request(address, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(unanswered);
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const event = parseJson(line.slice(5)); // The gateway writes each event on one line.
      if (event.error) throw new ApiError(event.error.message, event.error.code);
      yield event;
    }
  }
}

async function request(address, options) {
  if (!address.startsWith("console/api/issuer/")) await keepFresh();
  const headers = { "a2a-version": "1.0" };
  if (options.body) headers["content-type"] = "application/json";
  Object.assign(headers, options.headers);
  if (session.token) headers.authorization = `Bearer ${session.token}`;
  const response = await fetch(new URL(address, GATEWAY), {
    ...options,
    headers,
    cache: "no-store",
  }).catch(unanswered);
  if (response.ok) return response;
  const said = await response.json().catch(() => null);
  const message = said?.error?.message ?? `The gateway answered with status ${response.status}`;
  const error = new ApiError(message, response.status, said?.error?.details);
  if (response.status === 401) dispatchEvent(new CustomEvent("refused"));
  throw error;
}

async function read(response) {
  const text = await response.text().catch(unanswered);
  try {
    return parseJson(text);
  } catch {
    throw new ApiError("The answer did not come from a Moot gateway", 502);
  }
}

function unanswered() {
  throw new ApiError("The gateway did not answer", 0);
}
