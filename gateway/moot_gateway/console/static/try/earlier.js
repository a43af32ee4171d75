// The list of a user's earlier conversations.

import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { stateLabel, WAITING } from "../lib/lifecycle.js";
import { loading } from "../lib/watch.js";
import { button, dialog, notice, status, when } from "../lib/widgets.js";

const TASKS_AT_ONCE = 100;

/** With no `agent`, it lists those with every agent. `addressOf` gives a context's link. */
export function showEarlier(agent, addressOf) {
  const conversations = new Map(); // by context, the latest first
  const [list, foot] = [h("ol.earlier"), h("")];
  dialog("Earlier conversations", list, foot);
  load("");

  async function load(page) {
    fill(foot, loading());
    try {
      const query = { agent, mine: true, limit: TASKS_AT_ONCE, page };
      const { tasks, next } = await get("console/api/tasks", query);
      const known = conversations.size;
      for (const task of tasks) {
        const later = conversations.get(task.contextId);
        conversations.set(task.contextId, { ...task, ...later, title: task.title || later?.title });
      }
      fill(list, [...conversations.values()].map(row));
      const none = !conversations.size && h("p.muted", "There are none yet.");
      fill(foot, next ? button("Show more", "", () => load(next)) : none);
      [...list.querySelectorAll("a")].at(known < conversations.size ? known : -1)?.focus();
    } catch (error) {
      const again = button("Try again", "", () => load(page), "small");
      fill(foot, notice("bad", h(".row", h("span.grow", error.message), again)));
    }
  }

  function row({ contextId, title, agent: name, state, updated }) {
    const label = stateLabel(state);
    return h(
      "li",
      h(
        "a.row.nowrap",
        { href: addressOf(contextId), onclick: () => list.closest("dialog").close() },
        h(".grow", h(".clip", title || "Untitled"), h(".muted.small.clip", name, " · ", when(updated))),
        (label === "working" || WAITING.includes(label)) && status(label),
      ),
    );
  }
}
