// A call tree on a time line.

import { h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { arrowKeys, toneOf } from "../lib/widgets.js";
import { kindOf, ownState, stateWord } from "./kinds.js";

const GAPS = new Map([
  ["down", "Agent is down"],
  ["foreign", "Another vendor's agent"],
  ["missing", "No longer stored"],
  ["pending", "Not delivered yet"],
  ["hidden", "Hidden from you"],
  ["more", "More than can be shown"],
]);

export const gapName = (node) => GAPS.get(node.gap) ?? "Not known";

/**
 * The tree as rows in order, with times in ms. Each agent has its own clock, so no row may begin
 * before its parent. A call and the one task that it opened make one row, whose `operation` is the
 * call.
 */
export function rowsOf(node, now, depth = 0, id = "", floor = -Infinity) {
  const [only] = node.children;
  const opened = node.kind === "call" && node.children.length === 1 && only.kind === "task" && only;
  const shown = opened ? { ...opened, reason: opened.reason || node.reason } : node;
  const begun = node.start ?? shown.start;
  const start = begun ? Math.max(Date.parse(begun), floor) : Math.max(floor, 0);
  const timed = Boolean(begun && (node.end || !node.gap));
  const end = !timed ? start : node.end ? Date.parse(node.end) : now;
  const row = { node: shown, operation: node.key && node, id, depth, start, end: Math.max(start, end), timed };
  const below = (child, n) =>
    rowsOf(child, now, depth + 1, `${id}/${child.key || child.taskId || n}`, start);
  return [row, ...numbered(shown.children).flatMap(below)];
}

/** An attempt has its step's name, which says less than which attempt it was. */
function numbered(nodes) {
  let attempts = 0;
  const numberOf = (node) => ({ ...node, name: `no. ${(attempts += 1)}` });
  return nodes.map((node) => (node.kind === "attempt" ? numberOf(node) : node));
}

export function waterfall(rows, chosen, onchoose) {
  const { start } = rows[0];
  const span = Math.max(rows.reduce((last, row) => Math.max(last, row.end), start) - start, 1);
  const choose = (row, element) => {
    for (const each of items) mark(each, each === element);
    onchoose(row);
  };
  const items = rows.map((row) => mark(item(row, start, span, choose), row.id === chosen));
  const ticks = [0, 0.5, 1].map((share) =>
    h("span", rows[0].timed && (share ? duration(share * span) : "0")),
  );
  const onkeydown = arrowKeys("ArrowUp", "ArrowDown");
  return h(
    ".waterfall.panel",
    h(
      ".span.scale",
      { "aria-hidden": true },
      h("span", "Call"),
      h(".ticks", ticks),
      h("span.right", "Time"),
      h("span.right.wide", "Tokens"),
    ),
    h(".spans.scroll", { role: "tree", "aria-label": "Call tree", onkeydown }, items),
  );
}

function mark(element, chosen) {
  element.setAttribute("aria-selected", chosen);
  element.tabIndex = chosen ? 0 : -1;
  return element;
}

function item(row, origin, span, choose) {
  const { node, depth, start, end, timed } = row;
  const tone = toneOf(node.state);
  const isTask = node.kind === "task";
  const isPlain = tone === "good" && !ownState(node);
  const bar = h(`span.bar.${isTask ? "task" : "operation"}`, {
    vars: { from: (start - origin) / span, length: (end - start) / span },
  });
  const attributes = {
    type: "button",
    role: "treeitem",
    "aria-level": depth + 1,
    "data-key": `row ${row.id}`,
  };
  const element = h(
    `button.span.${tone}.${node.gap && "gap"}`,
    { ...attributes, vars: { depth: Math.min(depth, 10) }, onclick: () => choose(row, element) },
    h(
      "span.label",
      { title: [isTask ? node.agent : node.kind, node.name].join(" ") },
      isTask ? [h("span.dot"), h("strong.clip", node.agent)] : h("span.kind.clip", node.kind),
      h(`span.clip.${isTask || !node.name ? "muted" : ""}`, node.name || kindOf(node).unnamed),
      node.attempts > 1 && h("span.flag.warn", `${node.attempts} attempts`),
      !node.gap && h(`span.${isPlain ? "unseen" : `flag.${tone}`}`, stateWord(node)),
    ),
    h("span.lane", node.gap ? h("span.hole", gapName(node)) : bar),
    h("span.right", timed && duration(end - start)),
    h("span.right.muted.wide", node.tokens > 0 && number(node.tokens)),
  );
  return element;
}
