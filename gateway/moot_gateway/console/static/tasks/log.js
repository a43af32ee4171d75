// A task's events: all that it stored, in order.

import { get, path } from "../lib/api.js";
import { apply, stateLabel } from "../lib/lifecycle.js";

const PAGES_AT_ONCE = 50;
const HIDDEN = [{ text: "(a credential, not shown)" }];

export class Log {
  events = [];
  more = false;
  #after = 0;
  #wantsSecret = false;

  constructor({ taskId, agent }) {
    this.address = path`traces/${taskId}/events`;
    this.agent = agent;
  }

  /** Fetches only what is new. */
  async catchUp(signal) {
    for (let pages = 0; pages < PAGES_AT_ONCE; pages += 1) {
      const page = await get(this.address, { agent: this.agent, after: this.#after }, signal);
      for (const { position, event } of page.events) {
        if (position > this.#after) this.events.push(this.#masked(event));
        this.#after = Math.max(position, this.#after);
      }
      if (!(this.more = page.more)) break;
    }
    return this.events.length;
  }

  /** The task as it stood after `count` events. */
  taskAt(count) {
    return this.events.slice(0, count).reduce(apply, null);
  }

  #masked(event) {
    if (event.message && this.#wantsSecret) return { message: { ...event.message, parts: HIDDEN } };
    const status = (event.statusUpdate ?? event.task)?.status;
    if (status) this.#wantsSecret = stateLabel(status.state) === "auth-required";
    return event;
  }
}
