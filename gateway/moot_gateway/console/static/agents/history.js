// An agent's cards, each with how it differs from the one before.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clip, count } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { when } from "../lib/widgets.js";

const MOST_CHANGES = 40;

export function cardHistory(name, signal) {
  const load = (signal) => get(path`agents/${name}/history`, {}, signal);
  const draw = (all) =>
    h(
      "ol.skills.panel",
      all.map((each, n) => revision(each, all[n + 1]?.card)),
    );
  return watch({ load, draw, signal });
}

function revision({ card, first_seen: firstSeen, instances }, before) {
  const all = before ? changes(bySkill(before), bySkill(card), "") : [];
  const more = all.length - MOST_CHANGES;
  return h(
    "li.stack.tight",
    h(
      ".row",
      h("h2", `Version ${card.version}`),
      instances > 0 && h("span.chip.lit", `on ${count(instances, "instance")}`),
      h("span.muted.grow.right", when(firstSeen)),
    ),
    before
      ? h("dl.changes", all.slice(0, MOST_CHANGES).map(change))
      : h("p.muted", `The earliest card kept, with ${count(card.skills.length, "skill")}.`),
    more > 0 && h("p.muted", `And ${count(more, "more change")}.`),
  );
}

// The addresses are the gateway's, and differ only by the version in them.
const bySkill = ({ supportedInterfaces, ...card }) => ({
  ...card,
  skills: Object.fromEntries(card.skills.map((s) => [s.id, s])),
});
const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

function changes(before, after, where) {
  if (isObject(before) && isObject(after)) {
    const keys = new Set([...Object.keys(before), ...Object.keys(after)]);
    return [...keys].flatMap((key) =>
      changes(before[key], after[key], where ? `${where}.${key}` : key),
    );
  }
  return JSON.stringify(before) === JSON.stringify(after) ? [] : [{ where, before, after }];
}

function change({ where, before, after }) {
  const side = (tag, value) =>
    value !== undefined &&
    h(tag, clip(typeof value === "string" ? value : JSON.stringify(value), 400));
  return [h("dt", h("code", where)), h("dd", side("del", before), side("ins", after))];
}
