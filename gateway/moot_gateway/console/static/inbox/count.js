// The number of questions that wait, as the navigation shows it.

import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { currentRoute } from "../lib/routes.js";

const PERIOD = 15_000; // Each count asks every agent.

export const badge = h("span.badge");

export function showCount(total) {
  fill(badge, total > 0 && [total > 99 ? "99+" : total, h("span.unseen", " waiting")]);
}

/** Keeps the count current until `signal` aborts. The inbox does so itself while it is open. */
export function keepCounting(signal) {
  const isOpen = () => currentRoute().section === "inbox";
  async function update() {
    if (signal.aborted || document.hidden || isOpen()) return;
    const inbox = await get("inbox", { limit: 1 }, signal).catch(() => null);
    if (inbox && !isOpen()) showCount(inbox.total);
  }
  setInterval(update, PERIOD);
  document.addEventListener("visibilitychange", update);
  addEventListener("hashchange", update);
  update();
}
