// What the console says of each kind of operation. A kind that is not here is shown by its name.

import { stateName } from "../lib/widgets.js";

// `unnamed` stands in for a name, `states` rewords states, and `about` explains the kind.
const KINDS = new Map(
  Object.entries({
    find: { unnamed: "an agent" },
    ask: { unnamed: "the caller", hasNoResult: true }, // An answer may be a credential.
    approval: {
      states: { working: "Waiting" },
      about: "The task puts a question to someone other than its caller.",
    },
    wait: { states: { working: "Waiting" }, about: "The task waits for a callback." },
    sleep: {
      states: { working: "Sleeping" },
      about: "The task waits for a time, and holds no worker meanwhile.",
      hasNoResult: true,
    },
    attempt: { about: "This is one try at a step that is tried again when it fails." },
    undo: {
      states: { completed: "Registered" },
      about: "The task registered this undo. It runs only if the task does not complete.",
      hasNoResult: true,
    },
    compensate: {
      states: { working: "Undoing", completed: "Undone" },
      about: "This runs an undo, because the task failed, was rejected or was cancelled.",
    },
    file: { unnamed: "a file", about: "The task stored a file. A rerun gets the same one." },
    memory: { about: "The task used its user's memories. The record holds only their ids." },
    now: { unnamed: "the time", about: "The task read the time. A rerun gets the same one." },
    uuid: { unnamed: "a random id", about: "The task made an id. A rerun gets the same one." },
  }),
);

export const kindOf = (node) => KINDS.get(node.kind) ?? {};

/** The kind's own word for a node's state, if it has one. */
export const ownState = (node) => kindOf(node).states?.[node.state];

export const stateWord = (node) => ownState(node) ?? stateName(node.state);
