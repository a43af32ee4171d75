// An agent's cards, each with how it differs from the one before.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { when } from "../lib/widgets.js";
import { cardChanges } from "./changes.js";

export function cardHistory(name, signal) {
  const load = (signal) => get(path`agents/${name}/history`, {}, signal);
  const draw = (all) =>
    h(
      "ol.skills.panel",
      all.map((each, n) => revision(each, all.slice(n + 1))),
    );
  return watch({ load, draw, period: 4000, signal });
}

function revision({ card, first_seen: firstSeen, instances }, earlier) {
  const text = JSON.stringify(card);
  const isReturn = earlier.some((each) => JSON.stringify(each.card) === text);
  return h(
    "li.stack.tight",
    h(
      ".row",
      h("h2", `Version ${card.version}`),
      isReturn && h("span.chip", "back to an earlier card"),
      instances > 0 && h("span.chip.lit", `on ${count(instances, "instance")}`),
      h("span.muted.grow.right", when(firstSeen)),
    ),
    earlier.length
      ? cardChanges(earlier[0].card, card)
      : h("p.muted", `The earliest card kept, with ${count(card.skills.length, "skill")}.`),
  );
}
