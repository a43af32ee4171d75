// What the router decided, and why.

import { h } from "../lib/dom.js";
import { meter } from "../lib/widgets.js";

const ROUTE = "urn:moot:ext:route:v1";
const REASONS = new Map([
  ["match", "Best match"],
  ["follow-up", "Same agent as before"],
  ["answer", "Answers its question"],
  ["picked", "Your choice"],
  ["named-skill", "Has the skill named"],
  ["fallback", "The fallback agent"],
  ["only-agent", "The only agent"],
  ["incomplete", "Needs more from you"],
  ["unmatched", "No sure match"],
]);

/** Only the router's word counts: an agent that is called directly could write the same key. */
export const decisionOf = (reply, routed) => (routed ? reply?.metadata?.[ROUTE] : null);

export function showDecision(decision, open, ontoggle) {
  const { agent, skill, score, reason, method, runnersUp = [] } = decision;
  const chosen = reason !== "unmatched" && { agent, skill, score, chosen: true };
  const ranked = [chosen, ...runnersUp].filter((each) => each?.score > 0);
  const why = REASONS.get(reason) ?? reason;
  if (!ranked.length) return h("p.decision.muted.small", why);
  const rows = ranked.map((each) =>
    h(
      `li.${each.chosen ? "chosen" : ""}`,
      h("span.grow.clip", h("strong", each.agent), each.skill && h("span.muted", ` ${each.skill}`)),
      meter(each.score),
    ),
  );
  const by = method && `, by ${method === "semantic" ? "meaning" : "words"}`;
  return h(
    "details.decision",
    { open, ontoggle },
    h("summary", `Routing: ${why.toLowerCase()}`, by),
    h("ol", rows),
  );
}
