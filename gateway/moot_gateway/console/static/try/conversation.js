// A conversation with one agent or with the router. It goes on while other pages are looked at.

import { ApiError, get, newId, path, post, stream } from "../lib/api.js";
import { apply, ENDED, isSettled, QUESTION, stateOf, WAITING } from "../lib/lifecycle.js";
import { termsOf } from "./question.js";
import { restoredTurns, turnsOf } from "./restore.js";
import { decisionOf } from "./routing.js";
import { keep, recall } from "./saved.js";

const LONGEST_PAUSE = 3000; // ms between tries, while an agent or the gateway is away
const MOST_REFUSALS = 30;

const pause = (failures) =>
  new Promise((done) => setTimeout(done, Math.min(300 * (failures + 1), LONGEST_PAUSE)));
const wordsOf = (turn) => (turn.task ? turn.task.status.message : turn.reply);
const standing = (task) => `${stateOf(task)} ${termsOf(task.status.message).id}`;

export class Conversation {
  turns = [];
  streams = true;
  /** Whether the conversation has earlier tasks than those in `turns`. */
  isCut = false;
  onchange = () => {};
  #closing = new AbortController();

  constructor(agent, contextId = "") {
    Object.assign(this, { agent, contextId, signal: this.#closing.signal });
    this.base = agent ? path`agents/${agent}/rest/` : "rest/";
  }

  get last() {
    return this.turns.at(-1);
  }

  get isBusy() {
    return Boolean(this.last?.busy || this.last?.cancelling);
  }

  /** The turn whose question the next message would answer: a task's, or the router's own. */
  get waiting() {
    const turn = this.last;
    if (!turn || this.isBusy) return null;
    if (turn.task) return WAITING.includes(stateOf(turn.task)) ? turn : null;
    return decisionOf(turn.reply, !this.agent)?.reason === "incomplete" ? turn : null;
  }

  /** The message that holds the open question. */
  get question() {
    return this.waiting && wordsOf(this.waiting);
  }

  get address() {
    return this.base + (this.streams ? "message:stream" : "message:send");
  }

  /** Fetch the conversation. With `taskId`, it is that task's, and ends with that task. */
  async restore(taskId) {
    const task = taskId && (await get(this.base + path`tasks/${taskId}`, {}, this.signal));
    if (task) this.contextId = task.contextId ?? "";
    const loose = recall("turns", this.agent, this.contextId) ?? [];
    Object.assign(this, await restoredTurns(this, loose));
    if (task && this.last?.task?.id !== task.id) {
      const others = this.turns.filter((turn) => turn.task?.id !== task.id);
      this.turns = [...others, ...(await turnsOf(task, this.agent, this.signal))];
    }
    // A message that was on its way at a reload is offered again only if nothing came after it.
    this.turns = this.turns.filter((turn) => turn.task || turn.reply || turn === this.last);
    for (const turn of new Map(this.turns.map((each) => [each.task?.id, each])).values()) {
      if (turn.task) this.#resume(turn);
      else if (!turn.reply) turn.error = new ApiError("This message may not have arrived", 0);
    }
  }

  #resume(turn) {
    // Of an agent that is down, the list has only the state that was last seen.
    const isBare = !turn.message && !turn.task.status.message && !turn.task.artifacts.length;
    if (isBare || !isSettled(turn.task)) this.#run(turn, () => this.#follow(turn, isBare));
    if (recall("cancel", turn.task.id)) this.cancel(turn);
  }

  /**
   * Gives the error if the message was refused, and then leaves no turn for it. A `secret` answer
   * is sent, but never shown or kept.
   */
  async send(parts, { skill, secret = false } = {}) {
    const [asking, { id }] = [this.waiting, termsOf(this.question)];
    const message = { messageId: newId(), role: "ROLE_USER", parts };
    if (this.contextId) message.contextId = this.contextId;
    if (asking?.task) message.taskId = asking.task.id;
    if (id) message.metadata = { [QUESTION]: { id } };
    else if (skill && !asking) message.metadata = { skill };
    // What earlier turns of the task have shown is not shown again.
    const artifacts = asking?.task?.artifacts ?? [];
    const shown = new Map(artifacts.map((each) => [each.artifactId, each.parts.length]));
    const picks = decisionOf(this.last?.reply, !this.agent)?.reason === "unmatched";
    const turn = { message, secret, shown, isAnswer: Boolean(asking || picks), task: null };
    this.turns.push(turn);
    await this.retry();
    if (!turn.error || turn.error.passing || turn.task) return null;
    this.turns.pop();
    this.#save();
    this.onchange(this.last);
    if (!(await this.refresh())) return turn.error;
    return new ApiError("Your answer was not used, because that question had closed.", 409);
  }

  /** The message keeps its id, so an agent that has already taken it does not run it twice. */
  async retry() {
    const turn = this.last;
    if (turn.busy) return;
    this.#save();
    await this.#run(turn, async () => {
      let cut = Boolean(turn.task);
      try {
        if (!cut) await this.#deliver(turn);
      } catch (error) {
        if (!turn.task || !error.passing) throw error;
        cut = true;
      }
      if (turn.task) await this.#follow(turn, cut);
      else if (!turn.reply) throw new ApiError("The answer ended before it began", 0);
    });
  }

  async #deliver(turn) {
    const { message } = turn;
    if (this.streams) return this.#read(turn, this.address, { message });
    const configuration = { returnImmediately: true };
    this.#take(turn, await post(this.address, { message, configuration }));
  }

  /** A question may be answered, cancelled or timed out elsewhere. Gives whether it has been. */
  async refresh() {
    const turn = this.waiting;
    if (!turn?.task) return false;
    const gone = { ...turn.task, status: { state: "TASK_STATE_CANCELED" } };
    const task = await get(this.base + path`tasks/${turn.task.id}`, {}, this.signal).catch(
      (error) => (error.status === 404 ? gone : turn.task),
    );
    if (turn !== this.waiting || standing(task) === standing(turn.task)) return false;
    this.#take(turn, { task });
    this.#run(turn, () => this.#follow(turn, false));
    return true;
  }

  /** It is asked for until the agent has heard it, even after a reload. */
  async cancel(turn = this.last) {
    if (turn.cancelling) return;
    const address = this.base + path`tasks/${turn.task.id}`;
    keep(true, "cancel", turn.task.id);
    Object.assign(turn, { cancelling: true, error: null });
    for (let failures = 0; turn.cancelling; failures += 1) {
      this.onchange(turn);
      try {
        const task = await post(`${address}:cancel`).catch(async (error) => {
          const now = !error.passing && (await get(address));
          if (now && ENDED.includes(stateOf(now))) return now;
          throw error;
        });
        turn.cancelling = false;
        if (!turn.busy) this.#take(turn, { task }); // Else its stream says so, in the right order.
      } catch (error) {
        if (error.passing) turn.reconnecting = true;
        else Object.assign(turn, { error, cancelling: false });
        if (error.passing) await pause(failures);
      }
    }
    keep(undefined, "cancel", turn.task.id);
    this.onchange(turn);
  }

  close() {
    this.#closing.abort();
    this.onchange = () => {};
  }

  async #run(turn, work) {
    Object.assign(turn, { busy: true, error: null });
    this.onchange(turn);
    await work().catch((error) => (turn.error = error));
    Object.assign(turn, { busy: false, reconnecting: false });
    this.onchange(turn);
  }

  /** A stream that was cut is no finished task: ask how the task stands, and listen again. */
  async #follow(turn, cut) {
    const address = this.base + path`tasks/${turn.task.id}`;
    let [failures, refusals] = [0, 0];
    while ((cut || !isSettled(turn.task)) && !this.signal.aborted) {
      await pause(failures);
      try {
        this.#take(turn, { task: await get(address, {}, this.signal) });
        [cut, failures] = [false, 0];
        if (this.streams && !isSettled(turn.task))
          await this.#read(turn, `${address}:subscribe`, {});
      } catch (error) {
        // A task that has just ended takes no subscribers; the next look will show that.
        if (!error.passing && (error.status !== 400 || ++refusals > MOST_REFUSALS)) throw error;
        failures += 1;
        turn.reconnecting = error.passing;
        this.onchange(turn);
      }
    }
  }

  async #read(turn, address, body) {
    for await (const event of stream(address, body, this.signal)) this.#take(turn, event);
  }

  #take(turn, event) {
    const isFirst = !turn.task;
    if (event.message && isFirst) turn.reply = event.message;
    else turn.task = apply(turn.task, event);
    turn.message ??= turn.task?.history.find((each) => each.role === "ROLE_USER");
    turn.reconnecting = false;
    const contextId = (turn.task ?? turn.reply)?.contextId;
    if (contextId && contextId !== this.contextId) {
      for (const kind of ["turns", "draft"]) {
        keep(recall(kind, this.agent, this.contextId), kind, this.agent, contextId);
        keep(undefined, kind, this.agent, this.contextId);
      }
      this.contextId = contextId;
    }
    if (isFirst) this.#save();
    this.onchange(turn);
  }

  /** Keep the turns that the server has no task for, and the answers to the router's questions. */
  #save() {
    const loose = this.turns.flatMap(({ message, reply, task, isAnswer, secret }, n) => {
      const before = this.turns[n - 1];
      if (secret || (task && !(isAnswer && before?.reply))) return [];
      const after = before?.message?.messageId;
      return [{ message, reply, isAnswer, after, isTaken: Boolean(task) }];
    });
    keep(loose.length ? loose : undefined, "turns", this.agent, this.contextId);
  }
}
