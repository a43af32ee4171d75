import { correctionButton } from "../corrections.js";
import { get, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { ENDED, WAITING } from "../lib/lifecycle.js";
import { backTo, to } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import { button, facts, linkButton, notice, status, when } from "../lib/widgets.js";
import { actOnOne, CANCEL, RESUME, retryOne } from "./acts.js";
import { inspector } from "./inspector.js";
import { standing, waitOf } from "./waits.js";
import { rowsOf, waterfall } from "./waterfall.js";

const NO_STARTS = ["undo", "compensate"]; // A retry cannot begin at these.

const isTaskOf = (node, step) =>
  node.kind === "task" && node.taskId === step.taskId && node.agent === step.agent;
const mayRetry = (node) => session.me.everyone && !node.gap && ENDED.includes(node.state);
const open = ({ task, agent }) => void location.assign(to.task(task.id, agent));

export function taskPage({ id, query, signal }) {
  const [details, trouble] = [
    h("section.inspector.panel.stack.tight", { "aria-label": "Chosen call" }),
    h(""),
  ];
  const kept = {};
  let chosen = "";
  let inspected, inspecting, rows, lastState;

  /** Leaves the details alone while they are of the same thing in the same state. */
  function inspect(row) {
    chosen = row.id;
    const { state, gap, readable, reason } = row.node;
    const step = row.operation;
    const owner = step && rows.find(({ node }) => isTaskOf(node, step))?.node;
    const canRetry = owner && mayRetry(owner) && !NO_STARTS.includes(step.kind);
    const retry = canRetry && (() => retryOne({ id: owner.taskId, agent: owner.agent }, step, open));
    if (inspected === (inspected = [row.id, state, gap, readable, reason, canRetry].join())) return;
    inspecting?.abort();
    inspecting = new AbortController();
    fill(details, inspector(row, kept, retry, AbortSignal.any([signal, inspecting.signal])));
  }

  function forgetDetails() {
    inspecting?.abort();
    inspected = undefined;
    fill(details);
    fill(trouble);
  }

  /** A failure to act is shown until the task changes, or its agent or the gateway is back. */
  function noteStanding(latest) {
    if (lastState !== latest && latest !== "unreachable") fill(trouble);
    lastState = latest;
  }

  function act(kind, task) {
    actOnOne(kind, task, (failure) => {
      fill(trouble, failure && notice("bad", failure));
      view.reload();
    });
  }

  const view = watch({
    async load(signal) {
      const [tree, page] = await Promise.all([
        get(path`traces/${id}`, { agent: query.agent }, signal),
        get("console/api/tasks", { id, agent: query.agent, limit: 1 }, signal),
      ]).catch((error) => {
        if (!signal.aborted) noteStanding("unreachable");
        throw error;
      });
      const known = page.tasks.find((each) => each.id === id);
      noteStanding(tree.gap ? "unreachable" : `${tree.state} ${known?.pause}`);
      return { tree, known, now: isOver(tree) ? 0 : Date.now() };
    },
    draw({ tree, known, now }) {
      const isPaused = tree.state === "working" && known?.pause;
      rows = rowsOf(isPaused ? { ...tree, state: standing(known) } : tree, now);
      inspect(rows.find((row) => row.id === chosen) ?? rows[0]);
      return [
        header(rows[0], known, act),
        known && waitNotice(known),
        summary(rows[0], known),
        waterfall(rows, chosen, inspect),
      ];
    },
    // The list may have been read a moment before the tree.
    until: ({ tree, known }) => isOver(tree) && (!known || ENDED.includes(standing(known))),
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

function header({ node }, known, act) {
  const { agent, taskId, state, parent } = node;
  const { everyone } = session.me;
  const task = { id: taskId, agent, title: known?.title ?? "" };
  const isOpen = known && !ENDED.includes(state);
  return h(
    "header.heading",
    h(
      ".row.nowrap.grow",
      h("h1.clip", known?.title.trim() || node.name || "Task"),
      state !== "unknown" && status(known?.pause ? standing(known) : state),
    ),
    h(
      ".row",
      parent &&
        linkButton(`Called by ${parent.agent}`, "left", to.task(parent.taskId, parent.agent)),
      known?.contextId && linkButton("Related tasks", "", to.tasks({ id: known.contextId })),
      isOpen && (known.mine || everyone) && button("Cancel task", "", () => act(CANCEL, task)),
      everyone && known?.pause === "held" && button("Resume", "", () => act(RESUME, task), "primary"),
      mayRetry(node) && state !== "completed" && button("Retry", "", () => retryOne(task, null, open)),
      known && correctionButton({ task: taskId, taskAgent: agent }),
      known?.mine &&
        WAITING.includes(state) &&
        linkButton("Answer", "try", to.try({ agent, task: taskId }), "primary"),
    ),
  );
}

function waitNotice(task) {
  const wait = waitOf(task);
  const advice = task.advice && h("p.verbatim.muted", task.advice);
  if (task.pause === "held") return notice("warn", h("p.verbatim", wait), advice);
  return wait && h("p.waits.verbatim", wait);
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
