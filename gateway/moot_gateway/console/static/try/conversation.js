// A conversation with one agent or with the router. It goes on while other pages are looked at.

import { ApiError, get, path, post, stream } from "../lib/api.js";
import { apply, isSettled, QUESTION, questionOf, stateOf, WAITING } from "../lib/lifecycle.js";

const MOST_RETRIES = 30; // a second apart: enough for an agent or the gateway to start again

export function newId() {
  // crypto.randomUUID is missing on plain HTTP.
  return [...crypto.getRandomValues(new Uint32Array(4))]
    .map((n) => n.toString(16).padStart(8, "0"))
    .join("");
}

export class Conversation {
  turns = [];
  contextId = "";
  streams = true;
  onchange = () => {};
  #closing = new AbortController();

  constructor(agent) {
    this.base = agent ? path`agents/${agent}/rest/` : "rest/";
  }

  get last() {
    return this.turns.at(-1);
  }

  /** The task that the next message would answer. */
  get waiting() {
    const task = this.last?.task;
    return task && !this.last.busy && WAITING.includes(stateOf(task)) ? task : null;
  }

  /** A `secret` answer is sent, but never shown. */
  send(parts, { skill, secret = false } = {}) {
    const question = this.waiting;
    const message = { messageId: newId(), role: "ROLE_USER", parts };
    if (this.contextId) message.contextId = this.contextId;
    if (question) message.taskId = question.id;
    else if (skill) message.metadata = { skill };
    const { id } = questionOf(question);
    if (id) message.metadata = { [QUESTION]: { id } };
    // What earlier turns of the task have shown is not shown again.
    const shown = new Map(question?.artifacts.map((each) => [each.artifactId, each.parts.length]));
    const address = this.base + (this.streams ? "message:stream" : "message:send");
    this.turns.push({ message, address, secret, shown, question, task: null, reply: null });
    return this.retry().then(() => question && this.#catchUp());
  }

  /** If an answer was refused because its question is gone, show how the task stands instead. */
  async #catchUp() {
    const { error, task, question } = this.last;
    if (!error || error.passing || task) return;
    const now = await get(this.base + path`tasks/${question.id}`).catch(() => question);
    if (stateOf(now) === stateOf(question) && questionOf(now).id === questionOf(question).id) return;
    this.withdraw();
    const turn = Object.assign(this.last, { overtaken: true });
    await this.#run(turn, async () => this.#take(turn, { task: now }));
  }

  /** The message keeps its id, so an agent that has already taken it does not run it twice. */
  retry() {
    const turn = this.last;
    return this.#run(turn, async () => {
      if (turn.task) return;
      const { message, address } = turn;
      if (this.streams) await this.#read(turn, address, { message });
      else
        this.#take(
          turn,
          await post(address, { message, configuration: { returnImmediately: true } }),
        );
    });
  }

  /** Take up a task that was begun elsewhere. */
  open(id) {
    const turn = { message: null, shown: new Map(), task: null, reply: null };
    this.turns.push(turn);
    return this.#run(turn, async () => {
      const task = await get(this.base + path`tasks/${id}`);
      turn.message = task.history?.[0];
      this.#take(turn, { task });
    });
  }

  /** Go back to before a message that was refused, and so to the question that it answered. */
  withdraw() {
    this.turns.pop();
    this.onchange(this.last);
  }

  async cancel() {
    const turn = this.last;
    try {
      const task = await post(this.base + path`tasks/${turn.task.id}:cancel`);
      if (!turn.busy) this.#take(turn, { task }); // Else its stream says so, in the right order.
    } catch (error) {
      turn.error = error;
      this.onchange(turn);
    }
  }

  close() {
    this.#closing.abort();
    this.onchange = () => {};
  }

  async #run(turn, begin) {
    Object.assign(turn, { busy: true, error: null });
    this.onchange(turn);
    try {
      let cut = false;
      await begin().catch((error) => {
        if (!turn.task || !error.passing) throw error;
        cut = true;
      });
      if (turn.task) await this.#follow(turn, cut);
      else if (!turn.reply) throw new ApiError("The answer ended before it began", 0);
    } catch (error) {
      turn.error = error;
    }
    Object.assign(turn, { busy: false, reconnecting: false });
    this.onchange(turn);
  }

  /** A stream that was cut is no finished task: ask how the task stands, and listen again. */
  async #follow(turn, cut) {
    const address = this.base + path`tasks/${turn.task.id}`;
    for (let failures = 0; (cut || !isSettled(turn.task)) && !this.#closing.signal.aborted;) {
      await new Promise((done) => setTimeout(done, failures ? 1000 : 300));
      try {
        this.#take(turn, { task: await get(address) });
        [cut, failures] = [false, 0];
        if (this.streams && !isSettled(turn.task))
          await this.#read(turn, `${address}:subscribe`, {});
      } catch (error) {
        // A task that has just ended takes no subscribers; the next look will show that.
        if (!(error.passing || error.status === 400) || ++failures > MOST_RETRIES) throw error;
        turn.reconnecting = error.passing;
        this.onchange(turn);
      }
    }
  }

  async #read(turn, address, body) {
    for await (const event of stream(address, body, this.#closing.signal)) this.#take(turn, event);
  }

  #take(turn, event) {
    if (event.message && !turn.task) turn.reply = event.message;
    else turn.task = apply(turn.task, event);
    turn.reconnecting = false;
    this.contextId = (turn.task ?? turn.reply)?.contextId || this.contextId;
    this.onchange(turn);
  }
}
