// How A2A events add up to a task.

export const QUESTION = "urn:moot:ext:question:v1";
const WITHDRAWN = "urn:moot:ext:withdrawn:v1";

export const ENDED = ["completed", "failed", "canceled", "rejected"];
export const WAITING = ["input-required", "auth-required"];
export const STATES = ["submitted", "working", ...WAITING, ...ENDED];

export const stateLabel = (wire) => wire.replace("TASK_STATE_", "").toLowerCase().replace("_", "-");
export const wireState = (label) => label && `TASK_STATE_${label.toUpperCase().replace("-", "_")}`;
export const stateOf = (task) => stateLabel(task.status.state);
export const isSettled = (task) => [...ENDED, ...WAITING].includes(stateOf(task));

/** Like `stateOf`, but tells "held" and "suspended" from "working", which A2A does not. */
export function standingOf(task) {
  if (stateOf(task) !== "working") return stateOf(task);
  return task.metadata?.held ? "held" : task.metadata?.waiting ? "suspended" : "working";
}

const isWithdrawn = (artifact) => artifact.metadata?.[WITHDRAWN] !== undefined;
const copy = (artifact) => ({ ...artifact, parts: [...(artifact.parts ?? [])] });

/** Changes `task` and gives it, but leaves the event as it was. */
export function apply(task, event) {
  if (event.task) {
    const { history = [], artifacts = [], metadata } = event.task;
    // A snapshot says that a pause is over by leaving it out.
    const { waiting, held, ...lasting } = task?.metadata ?? {};
    const known = { ...lasting, ...metadata };
    return {
      ...event.task,
      history: [...history],
      artifacts: artifacts.filter((each) => !isWithdrawn(each)).map(copy),
      metadata: known,
    };
  }
  if (!task) return task;
  if (event.statusUpdate) {
    task.status = event.statusUpdate.status;
    task.metadata = { ...task.metadata, ...event.statusUpdate.metadata };
    if (task.status.message && isSettled(task)) task.history.push(task.status.message);
  } else if (event.artifactUpdate) {
    const { artifact, append } = event.artifactUpdate;
    const at = task.artifacts.findIndex((each) => each.artifactId === artifact.artifactId);
    if (isWithdrawn(artifact)) task.artifacts = task.artifacts.filter((_, n) => n !== at);
    else if (at < 0) task.artifacts.push(copy(artifact));
    else if (append) task.artifacts[at].parts.push(...(artifact.parts ?? []));
    else task.artifacts[at] = copy(artifact);
  } else if (event.message) {
    task.history.push(event.message);
  }
  return task;
}
