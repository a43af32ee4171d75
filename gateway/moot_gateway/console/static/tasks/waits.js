// What the console says of a task that cannot go on by itself.

import { span } from "../lib/format.js";
import { stateLabel, WAITING } from "../lib/lifecycle.js";

const KINDS = new Map([
  ["sleep", "Sleeping"],
  ["approval", "Waiting for an answer"],
  ["callback", "Waiting for a callback"],
  ["turn", "Waiting for its turn"],
]);

/** The word for the state of a row of the list, which tells pauses from work. */
export function standing({ state, pause, waiting }) {
  if (pause === "suspended") return waiting.kind === "sleep" ? "sleeping" : "waiting";
  return pause || stateLabel(state);
}

/** What a row of the list waits for, or nothing. */
export function waitOf({ state, pause, waiting: { kind, to, until }, waitsFor }) {
  if (pause === "held") return waitsFor;
  if (WAITING.includes(stateLabel(state))) return waitsFor && `Asks: ${waitsFor}`;
  if (!KINDS.has(kind)) return kind ? waitsFor : "";
  const end = new Date(until);
  const time = end.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  return [
    KINDS.get(kind),
    to && ` from ${[to].flat().join(" or ")}`,
    until && ` until ${time}`,
    end > Date.now() && ` (${span(end - Date.now())} left)`,
  ]
    .filter(Boolean)
    .join("");
}
