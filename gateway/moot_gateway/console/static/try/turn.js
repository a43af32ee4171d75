// One message, and what came of it.

import { h } from "../lib/dom.js";
import { isSettled, standingOf, stateOf, WAITING } from "../lib/lifecycle.js";
import { showArtifact, showParts, textOf } from "../lib/parts.js";
import { to } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { avatar, button, code, dialog, linkButton, notice, status } from "../lib/widgets.js";
import { newId } from "./conversation.js";
import { curl } from "./curl.js";
import { showQuestion } from "./question.js";
import { decisionOf, showDecision } from "./routing.js";

const OVERTAKEN = "Your answer was not used, because that question had closed. This is the latest.";

export function showTurn(turn, talk, target) {
  const answer = turn.task ?? turn.reply;
  const name = target || answer?.metadata?.agent || "router";
  const decision = !turn.question && decisionOf(answer, !target);
  const said = turn.secret
    ? h("p.muted", "Credential sent")
    : showParts(turn.message?.parts, { plain: true });
  const noteOpen = ({ target }) => (turn.hidesDecision = !target.open);
  return [
    turn.message && h(".asked.stack.tight", said),
    h(
      ".answer",
      avatar(name),
      h(
        ".stack.tight.grow",
        h(".row", h("strong", name), turn.task && status(standingOf(turn.task))),
        turn.overtaken && notice("warn", OVERTAKEN),
        decision && showDecision(decision, !turn.hidesDecision, noteOpen),
        turn.task ? taskContent(turn, talk) : showParts(turn.reply?.parts, turn),
        turn === talk.last && decision?.reason === "unmatched" && choices(decision, talk),
        turn.busy && (pause(turn) || h("p.progress", progress(turn))),
        turn.error && failure(turn, talk),
        h(
          ".row.after",
          turn.task && linkButton("Trace", "tasks", to.task(turn.task.id, name), "plain.small"),
          turn.address &&
            !turn.secret &&
            button("Copy as curl", "terminal", () => showCurl(turn), "plain.small"),
          (turn.reply || turn.task?.artifacts.length > 0) && plainSwitch(turn, talk),
        ),
      ),
    ),
  ];
}

function taskContent(turn, talk) {
  const { task, shown } = turn;
  const fresh = task.artifacts.filter((each) => shown.get(each.artifactId) !== each.parts.length);
  return [fresh.map((each) => showArtifact(each, turn)), isSettled(task) && lastWords(turn, talk)];
}

function lastWords(turn, talk) {
  const { task } = turn;
  const [state, words] = [stateOf(task), task.status.message];
  const answer = turn === talk.last && ((parts) => talk.waiting && talk.send(parts));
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

function choices({ runnersUp = [] }, talk) {
  return h(
    ".row",
    runnersUp.map(({ agent }) => button(agent, "", () => talk.send([{ text: agent }]))),
  );
}

function pause({ task, reconnecting }) {
  if (!task || reconnecting) return null;
  const words = h("p", textOf(task.status.message?.parts));
  if (standingOf(task) === "held") return notice("warn", words);
  return standingOf(task) === "suspended" && h(".muted", words);
}

function progress({ task, reconnecting }) {
  if (reconnecting) return "Reconnecting";
  if (!task) return "Sending";
  return (!isSettled(task) && textOf(task.status.message?.parts)) || "Working";
}

function failure(turn, talk) {
  const last = turn === talk.last;
  const retry =
    last &&
    turn.address &&
    turn.error.passing &&
    button("Try again", "", () => talk.retry(), "small");
  return notice("bad", h(".row", h("span.grow", turn.error.message), retry));
}

function showCurl({ address, message }) {
  const command = curl(address, { message: { ...message, messageId: newId() } });
  // Only the same caller can go on with a task or a conversation.
  const caller = /^\w[\w.@-]*$/.test(session.me.name) ? session.me.name : "NAME";
  const advice = command.includes('Bearer $MOOT_TOKEN"') && [
    "First: ",
    h("code", `export MOOT_TOKEN=$(moot token ${caller})`),
  ];
  dialog("Copy as curl", code(command), advice && h("p.muted.small", advice));
}
