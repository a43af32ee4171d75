// One question of the inbox, with the means to answer it.

import { newId, path, post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { span } from "../lib/format.js";
import { QUESTION } from "../lib/lifecycle.js";
import { showParts } from "../lib/parts.js";
import { to } from "../lib/routes.js";
import { avatar, button, ignoreRepeats, when } from "../lib/widgets.js";
import { schemaForm } from "../try/form.js";
import { answerSchema, showQuestion } from "../try/question.js";

const SOON = 3_600_000;

/** Gives the `element`, and `update(isGone)`, which is to be called at each poll. */
export function questionCard(entry, onanswered) {
  const words = { parts: entry.parts, metadata: { [QUESTION]: { schema: entry.schema } } };
  const isYesOrNo = entry.schema?.type === "boolean";
  const fields = !isYesOrNo && schemaForm(answerSchema(words));
  const [timeLeft, outcome] = [h("span"), h("p.outcome", { role: "status", tabindex: -1 })];
  const messageIds = new Map(); // An answer that is sent again after an outage counts once.
  let state = "open";
  let refusal = ""; // It must outlast the closing of the question, which it often explains.

  function enter(next, tone, text) {
    state = next;
    controls.disabled = next !== "open";
    outcome.className = `outcome toned ${tone}`;
    fill(outcome, text);
    showTimeLeft();
  }

  async function answer([part]) {
    if (state !== "open") return;
    const key = JSON.stringify(part);
    if (!messageIds.has(key)) messageIds.set(key, newId());
    const body = { ...part, messageId: messageIds.get(key), questionId: entry.questionId };
    outcome.focus({ preventScroll: true });
    enter("sending", "quiet", "Sending…");
    try {
      await post(path`inbox/${entry.id}`, body);
      const isShort = !entry.secret && part.text?.length < 20;
      enter("answered", "good", isShort ? `You answered “${part.text}”.` : "You answered.");
      if (entry.secret) text.value = "";
      messageIds.clear();
    } catch (error) {
      const verdict = error.passing ? "may not have arrived" : "was not taken";
      refusal = `Your answer ${verdict}. ${error.message}`;
      enter("open", "bad", refusal);
      if (fields && fields.refuse(error.message)) fill(outcome);
    }
    onanswered();
  }

  function showTimeLeft() {
    const left = Date.parse(entry.until) - Date.now();
    timeLeft.className = `chip toned ${left < SOON ? "warn" : "quiet"}`;
    timeLeft.hidden = !entry.until || ["answered", "closed"].includes(state);
    timeLeft.title = new Date(entry.until).toLocaleString();
    if (entry.until) fill(timeLeft, left > 0 ? `${span(left)} left` : "Time is up");
  }

  function update(isGone) {
    if (isGone && state === "open") {
      if (controls.contains(document.activeElement)) outcome.focus({ preventScroll: true });
      const reason = refusal || "It was answered elsewhere, withdrawn or timed out.";
      enter("closed", refusal ? "bad" : "quiet", `This question has closed. ${reason}`);
    } else if (!isGone && state === "closed") enter("open", "quiet", "");
    showTimeLeft();
  }

  function onsubmit(event) {
    event.preventDefault();
    if (fields) {
      const read = fields.read();
      if (read) answer([{ data: read.value }]);
    } else if (text.value.trim()) answer([{ text: text.value }]);
    else text.focus();
  }

  function onkeydown(event) {
    const isLine = event.target.matches("textarea:not(.lines)");
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !isLine) return;
    event.preventDefault();
    form.requestSubmit();
  }

  const label = entry.secret ? "Credential" : "Your answer";
  const named = { "aria-label": label, placeholder: label };
  const text = entry.secret
    ? h("input.grow", { ...named, type: "password", autocomplete: "off" })
    : h("textarea.grow", { ...named, rows: 1 });
  const isFromTool = entry.parts.some(({ metadata: m }) => m?.approval || m?.elicitation || m?.consent);
  const hasVerdict = !isFromTool && !fields && (isYesOrNo || entry.to);
  const send = h(`button.button.${hasVerdict ? "" : "primary"}`, { type: "submit" }, "Send");
  const controls = h(
    "fieldset.stack.tight",
    // A question can quote its user, so it is shown letter for letter.
    isFromTool ? showQuestion(words, answer) : showParts(entry.parts, { plain: true }),
    fields && [fields.element, h(".row", send)],
    hasVerdict &&
      h(
        ".row",
        button("Yes", "check", () => answer([{ text: "yes" }]), "primary"),
        button("No", "close", () => answer([{ text: "no" }])),
      ),
    !fields && !isFromTool && !isYesOrNo && h(".row.nowrap", text, send),
  );
  const form = ignoreRepeats(h("form", { novalidate: true, onsubmit, onkeydown }, controls));
  return { element: h("li.panel.stack.tight", header(entry, timeLeft), form, outcome), update };
}

function header({ id, agent, from, to: asked, asked: time }, timeLeft) {
  const about = asked
    ? `${from ? `For ${from}, to` : "To"} ${asked.join(", ")}`
    : h("a", { href: to.task(id, agent) }, "Your task");
  return h(
    "header.row",
    agent && avatar(agent),
    h(".grow", h("h2", agent || "An agent"), h("p.muted.small", about, " · ", when(time))),
    timeLeft,
  );
}
