// What a waiting task asks: a plain question, leave to use a tool, a tool's own form, or consent.

import { h, outLink } from "../lib/dom.js";
import { visible } from "../lib/json.js";
import { QUESTION } from "../lib/lifecycle.js";
import { showJson, showParts } from "../lib/parts.js";
import { button } from "../lib/widgets.js";
import { fieldsOf } from "./schema.js";

const marked = (words, key) => words?.parts?.find((part) => part.metadata?.[key])?.metadata[key];

/** The `id`, `schema` and `until` of the question in a message, where it has them. */
export const termsOf = (words) => words?.metadata?.[QUESTION] ?? {};

/** The `server` and the `url` of a request for the user's OAuth grant, if a message is one. */
export const consentOf = (words) => marked(words, "consent");

/** The schema of the form that answers the question in a message, if it has one. */
export const answerSchema = (words) =>
  marked(words, "approval") ? null : (marked(words, "elicitation") ?? termsOf(words)).schema;

/** With `answer`, which sends parts, the question is still open. */
export function showQuestion(words, answer) {
  const [approval, form] = [marked(words, "approval"), marked(words, "elicitation")];
  function say(label, symbol, text, kind) {
    const element = button(label, symbol, () => answer([{ text }]), kind);
    element.dataset.key = `${label} ${words.messageId}`; // The focus passes to no other question.
    return element;
  }
  let [content, buttons] = [words ? showParts(words.parts) : h("p", "It needs more from you."), []];
  if (approval) {
    // What is approved is shown letter for letter, never as Markdown.
    content = [
      h("p", "May it use ", h("code", visible(String(approval.tool))), " with these arguments?"),
      showJson(approval.arguments ?? {}),
    ];
    buttons = [say("Approve", "check", "yes", "primary"), say("Deny", "close", "no")];
  } else if (consentOf(words)) {
    const { server, url } = consentOf(words);
    const said = `To let this task act as you at ${server}, open this link. It then goes on by itself.`;
    content = [h("p", said), h("p", outLink(String(url), String(url)))];
    buttons = [say("Decline", "close", "decline")];
  } else if (form) {
    const accept =
      !fieldsOf(form.schema).length &&
      button("Accept", "check", () => answer([{ data: {} }]), "primary");
    content = [
      showParts(words.parts, { plain: true }),
      typeof form.url === "string" && h("p", outLink(form.url, form.url)),
    ];
    buttons = [accept, say("Decline", "close", "decline")];
  }
  return h(".question.stack.tight", content, answer && buttons.length > 0 && h(".row", buttons));
}
