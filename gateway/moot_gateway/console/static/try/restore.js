// Makes a conversation's turns again from the tasks that the server has.

import { get } from "../lib/api.js";
import { stateOf, wireState } from "../lib/lifecycle.js";
import { Log } from "../tasks/log.js";

const MOST_TASKS = 100;

/** `loose` are the turns that opened no task, each with the id of the message that it came `after`. */
export async function restoredTurns({ base, agent, contextId, signal }, loose) {
  const query = { contextId, includeArtifacts: true, pageSize: MOST_TASKS };
  const { tasks = [], nextPageToken } = contextId ? await get(`${base}tasks`, query, signal) : {};
  const each = tasks.toReversed().map((task) => turnsOf(task, agent, signal));
  const turns = (await Promise.all(each)).flat();
  const place = (id) => turns.findIndex((turn) => turn.message?.messageId === id);
  for (const { after, ...turn } of loose) {
    const known = turns[place(turn.message.messageId)];
    // The agent is sent the whole request, but this is what the user said last.
    if (known) Object.assign(known, { message: turn.message, isAnswer: turn.isAnswer });
    else if (!turn.isTaken) {
      const at = after && place(after) < 0 ? turns.length : place(after ?? "") + 1;
      turns.splice(at, 0, { ...turn, shown: new Map(), task: null });
    }
  }
  return { turns, isCut: Boolean(nextPageToken) };
}

/** A turn for each of the user's messages. The last has the task, and the others its questions. */
export async function turnsOf(found, agent, signal) {
  const task = { history: [], artifacts: [], ...found };
  const starts = task.history.flatMap((each, n) => (each.role === "ROLE_USER" ? [n] : []));
  if (!starts.length) return [{ message: null, shown: new Map(), task }];
  const open = starts.length > 1 && (await openAnswers(task, agent, signal));
  return starts.map((start, n) => {
    const [message, end] = [task.history[start], starts[n + 1]];
    const asked = task.history.slice(start + 1, end).at(-1);
    const status = { state: wireState("input-required"), message: asked };
    return {
      message,
      isAnswer: n > 0,
      secret: n > 0 && !open.has(message.messageId),
      shown: new Map(),
      task: end ? { ...task, status, artifacts: [] } : task,
    };
  });
}

/** The ids of the answers that are known to be no credentials. Only a task's events tell. */
async function openAnswers(task, agent, signal) {
  const log = new Log({ taskId: task.id, agent: agent || task.metadata?.agent });
  await log.catchUp(signal).catch(() => {});
  const ids = new Set();
  let state;
  for (const { message, statusUpdate } of log.events) {
    if (statusUpdate) state = stateOf(statusUpdate);
    else if (message && state === "input-required") ids.add(message.messageId);
  }
  return ids;
}
