// What the server does not know of conversations: drafts, turns that opened no task, and which
// conversation was open. It stays in this tab, and goes when its user signs out.

import { session, stored } from "../lib/session.js";

const KEY = `moot-try ${import.meta.url}`;
const MOST_KEPT = 40;
const LARGEST = 1e6; // characters of one entry; a tab may store about five million in all
let entries, signedIn;

function all() {
  if (!entries) {
    const { user, pairs } = JSON.parse(stored("sessionStorage", KEY) || "{}");
    [entries, signedIn] = [new Map(user === session.me.name ? pairs : []), Boolean(session.token)];
  }
  return entries;
}

export const recall = (...key) => all().get(JSON.stringify(key));

/** `keep(value, ...key)`. The entries that were kept longest ago make room. */
export function keep(value, ...key) {
  all().delete(JSON.stringify(key));
  if (value !== undefined) entries.set(JSON.stringify(key), value);
  if (entries.size > MOST_KEPT) entries.delete(entries.keys().next().value);
}

function write() {
  if (!entries) return;
  let room = 4 * LARGEST;
  const fitting = [...entries].reverse().filter((pair) => {
    const { length } = JSON.stringify(pair);
    return length <= LARGEST && (room -= length) > 0;
  });
  const kept = { user: session.me?.name, pairs: fitting.reverse() };
  stored("sessionStorage", KEY, signedIn && !session.token ? "" : JSON.stringify(kept));
}

addEventListener("pagehide", write);
document.addEventListener("visibilitychange", write);
