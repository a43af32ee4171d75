// What is known of the chosen row of a call tree.

import { get, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { ENDED } from "../lib/lifecycle.js";
import { showJson } from "../lib/parts.js";
import { to } from "../lib/routes.js";
import { watch } from "../lib/watch.js";
import { button, notice, tabs, toneOf } from "../lib/widgets.js";
import { showTask, stepper } from "./events.js";
import { kindOf, stateWord } from "./kinds.js";
import { Log } from "./log.js";
import { gapName } from "./waterfall.js";

/** `kept` holds what should outlive the choice of a row: the open tab. `retry` may be missing. */
export function inspector({ node, depth }, kept, retry, signal) {
  const isTask = node.kind === "task";
  const title = isTask ? h("a", { href: to.agent(node.agent) }, node.agent) : node.kind;
  const own = isTask && depth > 0 && node.readable && node.taskId;
  return [
    h(
      ".row",
      h("h2", title, " ", h("span.muted", node.name)),
      node.state !== "unknown" && h(`span.status.${toneOf(node.state)}`, stateWord(node)),
      h("span.grow"),
      own && h("a.small", { href: to.task(node.taskId, node.agent) }, "Open this task"),
      retry && button("Retry from here", "", retry, "small"),
    ),
    kindOf(node).about && h("p.muted", kindOf(node).about),
    node.gap && notice("warn", h("p.verbatim", node.reason || gapName(node))),
    !node.gap && node.reason && notice("bad", h("p.verbatim", node.reason)),
    isTask ? taskContent(node, kept, signal) : result(node, signal),
  ];
}

function taskContent(node, kept, signal) {
  if (!node.readable)
    return !node.gap && h("p.muted", "Only an operator can read what agents said to each other.");
  const [log, place] = [new Log(node), {}];
  const panels = {
    Conversation: () => h(".stack.tight", showTask(log.taskAt(Infinity), node.agent)),
    Events: () => stepper(log, place),
  };
  return watch({
    load: (signal) => log.catchUp(signal),
    draw: () =>
      h(
        "",
        tabs(panels, kept.tab, (tab) => (kept.tab = tab)),
      ),
    until: () => !log.more && ENDED.includes(node.state),
    period: 1000,
    signal,
  });
}

function result(node, signal) {
  const { readable, taskId, key, agent } = node;
  if (!readable || kindOf(node).hasNoResult) return null;
  const load = (signal) => get(path`traces/${taskId}/results/${key}`, { agent }, signal);
  const show = () => fill(box, watch({ load, draw: ({ result }) => showJson(result), signal }));
  const box = h("", button("Show its result", "", show));
  return box;
}
