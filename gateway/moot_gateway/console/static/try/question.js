// What a waiting task asks: a plain question, leave to use a tool, or a tool's own form.

import { h, outLink } from "../lib/dom.js";
import { visible } from "../lib/json.js";
import { showJson, showParts } from "../lib/parts.js";
import { button } from "../lib/widgets.js";
import { fieldsOf } from "./schema.js";

const marked = (words, key) => words?.parts?.find((part) => part.metadata?.[key])?.metadata[key];

/** The schema of the form that answers a task's question, if it has one. */
export const answerSchema = (task) => marked(task?.status.message, "elicitation")?.schema;

/** With `answer`, which sends parts, the question is still open. */
export function showQuestion(words, answer) {
  const [approval, form] = [marked(words, "approval"), marked(words, "elicitation")];
  const say = (label, symbol, text, kind) => button(label, symbol, () => answer([{ text }]), kind);
  let [content, buttons] = [words ? showParts(words.parts) : h("p", "It needs more from you."), []];
  if (approval) {
    // What is approved is shown letter for letter, never as Markdown.
    content = [
      h("p", "May it use ", h("code", visible(String(approval.tool))), " with these arguments?"),
      showJson(approval.arguments ?? {}),
    ];
    buttons = [say("Approve", "check", "yes", "primary"), say("Deny", "close", "no")];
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
