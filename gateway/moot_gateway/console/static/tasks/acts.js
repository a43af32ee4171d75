// Cancelling, resuming and retrying. Each act is done to exactly the tasks that were confirmed.

import { GATEWAY, get, newId, path, post, queryString } from "../lib/api.js";
import { confirmation } from "../lib/confirmation.js";
import { fill, h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { ENDED, stateLabel, WAITING } from "../lib/lifecycle.js";
import { session } from "../lib/session.js";
import { notice } from "../lib/widgets.js";
import { quote } from "../try/curl.js";

const MOST = 1000; // tasks in one act
const MOST_NAMED = 5;
const AT_ONCE = 4;
const UNFINISHED = ["submitted", "working", "suspended", "unfinished", ...WAITING];

async function operate(verb, { id, agent }, options) {
  const [{ task, refusal }] = (await post(`admin/tasks/${verb}`, { id, agent, ...options }))
    .outcomes;
  if (refusal) throw new Error(refusal);
  if (verb === "resume" && task.pause === "held")
    throw new Error(`It is still held. ${task.waitsFor}`);
}

const retryRequest = ({ id, agent }, body) =>
  post(path`admin/tasks/${id}/retry` + queryString({ agent }), body).catch((error) => {
    error.message += remedy(error, id, body.from);
    throw error;
  });

/** An agent words its refusal of a retry for the command, whose options are not all here. */
function remedy({ reason, field }, id, step) {
  if (reason !== "UNSUPPORTED_OPERATION") return "";
  if (field === "from")
    return ". Here, choose that step in the task's call tree, and then “Retry from here”.";
  if (field !== "undone") return "";
  const options = `--gateway ${quote(GATEWAY.href)}${step ? ` --from ${quote(step)}` : ""}`;
  return (
    ". The console cannot give that. Run this, with an operator's --token unless you are in the " +
    `mesh's folder: moot task retry ${quote(id)} ${options} --undone UNDO=STEP`
  );
}

// `selects` gives the state to list, for the state that the list is filtered by. It gives nothing
// if the act applies to no such task.
export const CANCEL = {
  verb: "Cancel",
  done: "cancelled",
  effect: "A cancelled task stops for good, and its undos run.",
  selects: (state) =>
    state ? [...UNFINISHED, "held", "stranded"].includes(state) && state : "unfinished",
  perform: (task) =>
    session.me.everyone
      ? operate("cancel", task)
      : post(path`agents/${task.agent}/rest/tasks/${task.id}:cancel`),
};

export const RESUME = {
  verb: "Resume",
  done: "resumed",
  effect: "A resumed task moves to the version that new tasks get, and is tried again.",
  selects: (state) =>
    ["held", "undelivered"].includes(state)
      ? state
      : (!state || ["unfinished", "stranded"].includes(state)) && "stranded",
  choices: [
    ["", "Leave the task held"],
    ["use-record", "Use the step's recorded result"],
    ["run-again", "Run the step again, which repeats its effect"],
  ],
  perform: (task, { decision }) => operate("resume", task, decision && { decision }),
};

export const RETRY = {
  verb: "Retry",
  done: "retried",
  effect: "A retry is a new task that reuses the finished steps, and runs the others again.",
  selects: (state) => (state ? ENDED.includes(state) && state !== "completed" && state : "failed"),
  async perform(task, { requestId, ids }) {
    const plan = await retryRequest(task, { dryRun: true, requestId });
    if (ids.has(plan.parent)) throw new Error("The retry of the task that called it covers it.");
    if (plan.existed) throw new Error("It has been retried already.");
    await retryRequest(task, { requestId });
  },
};

const named = ({ id, agent, title }) => [title.trim() || id, h("span.muted", ` at ${agent}`)];

function some(items, show) {
  const rest = items.length - MOST_NAMED;
  return h(
    "ul.named",
    items.slice(0, MOST_NAMED).map((each) => h("li", show(each))),
    rest > 0 && h("li.muted", `and ${number(rest)} more`),
  );
}

/** What a confirmation of an act shows. `options()` gives what was chosen in it. */
function terms(act, tasks) {
  const [requestId, ids] = [newId(), new Set(tasks.map(({ id }) => id))];
  const options = act.choices?.map(([value, text]) => h("option", { value }, text));
  const choice = options && h("select", options);
  return {
    label: `${act.verb} ${count(tasks.length, "task")}`,
    content: [
      h("p", act.effect),
      some(tasks, named),
      choice && h("label.field", h("span", "If a step still differs from its record"), choice),
    ],
    options: () => ({ requestId, ids, decision: choice?.value }),
  };
}

/** Calls `ondone` with the words for a failure, or with nothing. */
export function actOnOne(act, task, ondone) {
  confirmation(`${act.verb} this task?`, async () => {
    const { label, content, options } = terms(act, [task]);
    const perform = () =>
      act.perform(task, options()).then(
        () => ondone(),
        (error) => ondone(`The task was not ${act.done}. ${error.message}`),
      );
    return { label, content, perform };
  });
}

export function actOnAll(act, filters, ondone) {
  const status = act.selects(filters.status);
  confirmation(`${act.verb} the ${status} tasks of this list?`, async (signal) => {
    const { tasks, next, unreachable, indexing } = await collect({ ...filters, status }, signal);
    const missing = [...new Set([...unreachable, ...indexing])];
    const warnings = [
      missing.length > 0 && notice("warn", `Tasks of ${missing.join(", ")} may be missing.`),
      next && notice("warn", `More tasks match. These are the first ${number(tasks.length)}.`),
    ];
    if (!tasks.length) return { content: [h("p", `This list has no ${status} task.`), warnings] };
    const { label, content, options } = terms(act, tasks);
    const perform = (progress) => performAll(act, tasks, options(), progress, signal).finally(ondone);
    return { label, content: [content, warnings], perform };
  });
}

async function collect(filters, signal) {
  const found = new Map();
  const [unreachable, indexing] = [[], []];
  let next = "";
  do {
    const page = await get("console/api/tasks", { ...filters, page: next, limit: 100 }, signal);
    for (const task of page.tasks) found.set(`${task.agent} ${task.id}`, task);
    unreachable.push(...page.unreachable);
    indexing.push(...page.indexing);
    next = page.next;
  } while (next && found.size < MOST);
  return { tasks: [...found.values()], next, unreachable, indexing };
}

async function performAll(act, tasks, options, progress, signal) {
  const failures = [];
  let done = 0;
  async function work(queue) {
    while (queue.length && !signal.aborted) {
      const task = queue.shift();
      await act.perform(task, options).then(
        () => (done += 1),
        (error) => failures.push([task, error.message]),
      );
      const tried = number(done + failures.length);
      fill(progress, `${tried} of ${number(tasks.length)} so far. Closing this stops the rest.`);
    }
  }
  // Those that wait go first, or they would start as the others free their keys and places.
  const waits = ({ state }) => stateLabel(state) === "submitted";
  for (const queue of [tasks.filter(waits), tasks.filter((task) => !waits(task))]) {
    await Promise.all(Array.from({ length: AT_ONCE }, () => work(queue)));
  }
  const told = (n) => `${count(n, "task")} ${n === 1 ? "was" : "were"}`;
  return [
    h("p", `${told(done)} ${act.done}.`),
    failures.length > 0 &&
      notice(
        "warn",
        h("p", `${told(failures.length)} not ${act.done}:`),
        some(failures, ([task, reason]) => [named(task), ": ", reason]),
      ),
  ];
}

/** Shows what a retry would run again. `step` is a node of the call tree, or nothing. */
export function retryOne(task, step, onopened) {
  const title = step ? `Retry from ${step.name || step.kind}?` : "Retry this task?";
  confirmation(title, async () => {
    const asked = { from: step?.key, requestId: newId() };
    const plan = await retryRequest(task, { ...asked, dryRun: true });
    if (plan.existed) {
      const content = h("p", "This task has been retried already.");
      return { label: "Open the retry", content, perform: async () => onopened(plan) };
    }
    const line = ({ name, reused, reason, depth = 0 }) =>
      h(
        "li",
        { vars: { depth } },
        h("strong", name),
        h(`span.toned.${reused ? "quiet" : "warn"}`, reused ? " is reused" : " runs again"),
        reason && h("span.muted", ` (it ${reason})`),
      );
    const content = [
      h("p", `This opens a new task at ${plan.agent}. A step that runs again repeats its effect.`),
      plan.retryOf !== task.id && notice("warn", "It goes on from this task's latest retry."),
      plan.parent && notice("warn", "The task that called this one will not get the new result."),
      h("ul.named", plan.operations.map(line)),
    ];
    const perform = async () => onopened(await retryRequest(task, asked));
    return { label: "Retry 1 task", content, perform };
  });
}
