// One message, and what came of it.

import { correctionButton } from "../corrections.js";
import { h } from "../lib/dom.js";
import { isSettled, standingOf, stateOf, WAITING } from "../lib/lifecycle.js";
import { showArtifact, showParts, textOf } from "../lib/parts.js";
import { to } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { avatar, button, code, dialog, linkButton, notice, status } from "../lib/widgets.js";
import { curl, exchangeOf } from "./curl.js";
import { showQuestion } from "./question.js";
import { decisionOf, showDecision } from "./routing.js";

/** `say` sends parts as the next message. */
export function showTurn(turn, talk, say) {
  const target = talk.agent;
  const answer = turn.task ?? turn.reply;
  const name = target || answer?.metadata?.agent || "router";
  const decision = !(turn.isAnswer && turn.message.taskId) && decisionOf(answer, !target);
  const exchange = exchangeOf(turn, talk);
  const repeatable = exchange.every((each) => each.message && !each.secret);
  const said = turn.secret
    ? h("p.muted", "Answer sent, and not shown")
    : showParts(turn.message?.parts, { plain: true });
  const text = !turn.secret && turn.message?.parts.map((part) => part.text ?? "").join("\n");
  const request = turn.task ? { task: turn.task.id, taskAgent: name } : text && { text };
  const noteOpen = ({ target }) => (turn.hidesDecision = !target.open);
  return [
    turn.message && h(".asked.stack.tight", said),
    h(
      ".answer",
      avatar(name),
      h(
        ".stack.tight.grow",
        h(".row", h("strong", name), turn.task && status(standingOf(turn.task))),
        decision && showDecision(decision, !turn.hidesDecision, noteOpen),
        turn.task
          ? taskContent(turn, talk, say)
          : decision?.reason === "incomplete"
            ? showQuestion(turn.reply)
            : showParts(turn.reply?.parts, turn),
        turn === talk.last && decision?.reason === "unmatched" && choices(decision, say),
        (turn.busy || turn.cancelling) && (pause(turn) || h("p.progress", progress(turn))),
        turn.error && failure(turn, talk),
        h(
          ".row.after",
          turn.task && linkButton("Trace", "tasks", to.task(turn.task.id, name), "plain.small"),
          decision && request && correctionButton(request, "plain.small"),
          repeatable &&
            button("Copy as curl", "terminal", () => showCurl(exchange, talk), "plain.small"),
          (turn.reply || turn.task?.artifacts.length > 0) && plainSwitch(turn, talk),
        ),
      ),
    ),
  ];
}

function taskContent(turn, talk, say) {
  const { task, shown } = turn;
  const fresh = task.artifacts.filter((each) => shown.get(each.artifactId) !== each.parts.length);
  const ending = isSettled(task) && lastWords(turn, turn === talk.waiting && say);
  return [fresh.map((each) => showArtifact(each, turn)), ending];
}

function lastWords(turn, answer) {
  const { task } = turn;
  const [state, words] = [stateOf(task), task.status.message];
  if (WAITING.includes(state)) return !turn.busy && showQuestion(words, answer);
  if (state === "failed" || state === "rejected") {
    return notice("bad", words ? showParts(words.parts, { plain: true }) : "It gave no reason.");
  }
  // Some agents leave their answer only in the history.
  const latest = task.history.at(-1);
  const spoken = state === "completed" && !task.artifacts.length && latest?.role === "ROLE_AGENT";
  return showParts((words ?? (spoken ? latest : null))?.parts, turn);
}

function plainSwitch(turn, talk) {
  const element = button(
    turn.plain ? "Show formatted" : "Show as text",
    "file",
    flip,
    "plain.small",
  );
  function flip() {
    turn.plain = !turn.plain;
    talk.onchange(turn);
  }
  element.dataset.key = "plain";
  return element;
}

function choices({ runnersUp = [] }, say) {
  return h(
    ".row",
    runnersUp.map(({ agent }) => button(agent, "", () => say([{ text: agent }]))),
  );
}

function pause({ task, reconnecting, cancelling }) {
  if (!task || reconnecting || cancelling) return null;
  const words = h("p", textOf(task.status.message?.parts));
  if (standingOf(task) === "held") return notice("warn", words);
  return standingOf(task) === "suspended" && h(".muted", words);
}

function progress({ task, reconnecting, cancelling }) {
  if (cancelling) return reconnecting ? "Cancelling as soon as the agent is back" : "Cancelling";
  if (reconnecting) return "Reconnecting";
  if (!task) return "Sending";
  return (!isSettled(task) && textOf(task.status.message?.parts)) || "Working";
}

function failure(turn, talk) {
  const last = turn === talk.last;
  const retry =
    last &&
    !turn.busy &&
    turn.error.passing &&
    button("Try again", "", () => talk.retry(), "small");
  return notice("bad", h(".row", h("span.grow", turn.error.message), retry));
}

function showCurl(exchange, talk) {
  const command = curl(exchange, talk);
  // Only the same caller can go on with a task or a conversation.
  const caller = /^\w[\w.@-]*$/.test(session.me.name) ? session.me.name : "NAME";
  const advice = command.includes('Bearer $MOOT_TOKEN"') && [
    "First: ",
    h("code", `export MOOT_TOKEN=$(moot token ${caller})`),
  ];
  const repeats =
    exchange.length > 1 &&
    h("p", "This sends the request again, and gives the same answers without showing the questions.");
  dialog("Copy as curl", repeats, code(command), advice && h("p.muted.small", advice));
}
