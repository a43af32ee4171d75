import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { empty, heading, notice } from "../lib/widgets.js";
import { questionCard } from "./card.js";
import { showCount } from "./count.js";

const keyOf = ({ agent, id, questionId, asked }) => [agent, id, questionId ?? asked].join(" ");
const urgency = (a, b) =>
  (Date.parse(a.until) || Infinity) - (Date.parse(b.until) || Infinity) ||
  Date.parse(a.asked) - Date.parse(b.asked);

/**
 * A card is never drawn again, moved or removed while the page is open, and new ones go last. So
 * what is typed stays, and no question slides under the pointer.
 */
export function inboxPage({ signal }) {
  const cards = new Map();
  const list = h("ol.inbox.stack");

  function arrange({ questions, total, incomplete }) {
    showCount(total);
    for (const entry of questions.toSorted(urgency)) {
      if (cards.has(keyOf(entry))) continue;
      const card = questionCard(entry, () => view.reload());
      cards.set(keyOf(entry), card);
      list.append(card.element);
    }
    const open = new Set(questions.map(keyOf));
    const isWhole = !incomplete && total <= questions.length;
    for (const [key, card] of cards) card.update(isWhole && !open.has(key));
  }

  const view = watch({
    async load(signal) {
      const inbox = await get("inbox", {}, signal);
      if (!signal.aborted) arrange(inbox);
      return { ...inbox, questions: inbox.questions.length, isBlank: !cards.size };
    },
    draw: ({ questions, total, incomplete, isBlank }) => [
      incomplete && notice("warn", "An agent did not answer, so questions may be missing."),
      total > questions &&
        h("p.muted", `${number(total)} questions wait. More appear as you answer these.`),
      isBlank &&
        !incomplete &&
        empty("inbox", "Nothing waits for you", "Questions appear here as agents ask them."),
    ],
    ongone: () => (cards.clear(), fill(list)),
    period: 3000,
    signal,
  });
  return [
    heading("Inbox", "The questions and approvals that wait for you, most urgent first."),
    list,
    view,
  ];
}
