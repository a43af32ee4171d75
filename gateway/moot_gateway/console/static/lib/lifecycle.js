// How A2A events add up to a task.

export const ENDED = ["completed", "failed", "canceled", "rejected"];
export const WAITING = ["input-required", "auth-required"];
export const STATES = ["submitted", "working", ...WAITING, ...ENDED];

export const stateLabel = (wire) => wire.replace("TASK_STATE_", "").toLowerCase().replace("_", "-");
export const wireState = (label) => label && `TASK_STATE_${label.toUpperCase().replace("-", "_")}`;
export const stateOf = (task) => stateLabel(task.status.state);
export const isSettled = (task) => [...ENDED, ...WAITING].includes(stateOf(task));

const copy = (artifact) => ({ ...artifact, parts: [...(artifact.parts ?? [])] });

/** Changes `task` and gives it, but leaves the event as it was. */
export function apply(task, event) {
  if (event.task) {
    const { history = [], artifacts = [], metadata } = event.task;
    const known = { ...task?.metadata, ...metadata };
    return {
      ...event.task,
      history: [...history],
      artifacts: artifacts.map(copy),
      metadata: known,
    };
  }
  if (!task) return task;
  if (event.statusUpdate) {
    task.status = event.statusUpdate.status;
    if (task.status.message && isSettled(task)) task.history.push(task.status.message);
  } else if (event.artifactUpdate) {
    const { artifact, append } = event.artifactUpdate;
    const at = task.artifacts.findIndex((each) => each.artifactId === artifact.artifactId);
    if (at < 0) task.artifacts.push(copy(artifact));
    else if (append) task.artifacts[at].parts.push(...(artifact.parts ?? []));
    else task.artifacts[at] = copy(artifact);
  } else if (event.message) {
    task.history.push(event.message);
  }
  return task;
}
