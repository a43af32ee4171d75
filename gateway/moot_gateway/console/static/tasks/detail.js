import { get, path, post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { ENDED, WAITING } from "../lib/lifecycle.js";
import { backTo, to } from "../lib/routes.js";
import { watch } from "../lib/watch.js";
import { button, facts, linkButton, notice, status, when } from "../lib/widgets.js";
import { inspector } from "./inspector.js";
import { rowsOf, waterfall } from "./waterfall.js";

export function taskPage({ id, query, signal }) {
  const [details, trouble] = [
    h("section.inspector.panel.stack.tight", { "aria-label": "Chosen call" }),
    h(""),
  ];
  const kept = {};
  let chosen = "";
  let inspected, inspecting, listed, standing;

  /** Leaves the details alone while they are of the same thing in the same state. */
  function inspect(row) {
    chosen = row.id;
    const { state, gap, readable, reason } = row.node;
    if (inspected === (inspected = [row.id, state, gap, readable, reason].join())) return;
    inspecting?.abort();
    inspecting = new AbortController();
    fill(details, inspector(row, kept, AbortSignal.any([signal, inspecting.signal])));
  }

  function forgetDetails() {
    inspecting?.abort();
    inspected = undefined;
    fill(details);
    fill(trouble);
  }

  /** A failure to cancel is shown until the task changes, or its agent or the gateway is back. */
  function noteStanding(latest) {
    if (standing !== latest && latest !== "unreachable") fill(trouble);
    standing = latest;
  }

  async function cancel(agent) {
    fill(trouble);
    await post(path`agents/${agent}/rest/tasks/${id}:cancel`).catch((error) =>
      fill(trouble, notice("bad", `The task was not cancelled. ${error.message}`)),
    );
    view.reload();
  }

  const view = watch({
    async load(signal) {
      const [tree, page] = await Promise.all([
        get(path`traces/${id}`, { agent: query.agent }, signal),
        listed ?? get("console/api/tasks", { id, agent: query.agent, limit: 1 }, signal),
      ]).catch((error) => {
        if (!signal.aborted) noteStanding("unreachable");
        throw error;
      });
      noteStanding(tree.gap ? "unreachable" : tree.state);
      listed = page;
      return { tree, now: isOver(tree) ? 0 : Date.now() };
    },
    draw({ tree, now }) {
      const rows = rowsOf(tree, now);
      inspect(rows.find((row) => row.id === chosen) ?? rows[0]);
      const known = listed.tasks.find((each) => each.id === id);
      return [
        header(rows[0], known, cancel),
        summary(rows[0], known),
        waterfall(rows, chosen, inspect),
      ];
    },
    until: ({ tree }) => isOver(tree),
    ongone: forgetDetails,
    period: 1500,
    signal,
  });
  return [h("a.back", { href: backTo("tasks") }, "Tasks"), trouble, h(".stack", view, details)];
}

/** Whether nothing in the tree can change any more. A gap closes when its agent is back. */
function isOver(node) {
  const still = node.gap ? !["down", "pending"].includes(node.gap) : ENDED.includes(node.state);
  return still && node.children.every(isOver);
}

function header({ node }, known, cancel) {
  const { agent, taskId, state, parent } = node;
  const open = known?.mine && !ENDED.includes(state);
  return h(
    "header.heading",
    h(
      ".row.nowrap.grow",
      h("h1.clip", known?.title.trim() || node.name || "Task"),
      state !== "unknown" && status(state),
    ),
    h(
      ".row",
      parent &&
        linkButton(`Called by ${parent.agent}`, "left", to.task(parent.taskId, parent.agent)),
      known?.contextId && linkButton("Related tasks", "", to.tasks({ id: known.contextId })),
      open && button("Cancel task", "", () => cancel(agent)),
      open &&
        WAITING.includes(state) &&
        linkButton("Answer", "try", to.try({ agent, task: taskId }), "primary"),
    ),
  );
}

function summary({ node, start, end, timed }, known) {
  return facts([
    ["Agent", h("a", { href: to.agent(node.agent) }, node.agent)],
    ["Caller", node.caller || known?.caller],
    ["Started", node.start && when(node.start)],
    ["Time", timed && duration(end - start)],
    ["Tokens", node.tokens > 0 && number(node.tokens)],
    ["Task id", h("code", node.taskId)],
    ["Trace id", node.traceId && h("code", node.traceId)],
  ]);
}
