import { GATEWAY } from "../lib/api.js";
import { visible } from "../lib/json.js";
import { session } from "../lib/session.js";

const LONGEST_ARGUMENT = 30_000; // characters; Linux takes 128 KiB

const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A command for a POSIX shell. The token is named, never written. */
export function curl(address, body) {
  const json = visible(JSON.stringify(body));
  const long = json.length > LONGEST_ARGUMENT;
  return [
    long && `printf %s ${quote(json)} |`,
    `curl -N ${quote(new URL(address, GATEWAY).href)}`,
    session.token && '-H "Authorization: Bearer $MOOT_TOKEN"',
    "-H 'A2A-Version: 1.0' -H 'Content-Type: application/json'",
    `--data-binary ${long ? "@-" : quote(json)}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
