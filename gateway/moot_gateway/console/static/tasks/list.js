import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { stateLabel, STATES, wireState } from "../lib/lifecycle.js";
import { remember, to, turnedPages } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import {
  empty,
  heading,
  pager,
  searchBox,
  select,
  stateName,
  status,
  table,
  when,
} from "../lib/widgets.js";

const PAGE = 25;

export function tasksPage({ query, signal }) {
  const wanted = { id: query.id, agent: query.agent, state: query.state, mine: query.mine };
  let pages = turnedPages(); // The tokens that led here.
  const turnTo = (tokens) => {
    pages = tokens;
    remember(to.tasks(wanted), pages);
    list.reload();
    scrollTo(0, 0);
  };
  const filter = (name) => (value) => {
    wanted[name] = value;
    turnTo([]);
  };
  const list = watch({
    load: (signal) => {
      const asked = { ...wanted, state: wireState(wanted.state), page: pages.at(-1), limit: PAGE };
      return get("console/api/tasks", asked, signal);
    },
    draw: (page) => draw(page, Object.values(wanted).some(Boolean), pages, turnTo),
    period: 3000,
    signal,
  });
  const { everyone } = session.me;
  const states = [["", "Any state"], ...STATES.map((state) => [state, stateName(state)])];
  return [
    heading(
      "Tasks",
      `${everyone ? "All" : "Your"} tasks that went through the gateway, latest first.`,
    ),
    h(
      ".toolbar",
      searchBox("Task or context id", wanted.id, filter("id"), signal),
      agentFilter(wanted.agent, filter("agent"), signal),
      select("State", states, wanted.state, filter("state")),
      everyone &&
        select(
          "Caller",
          [
            ["", "Any caller"],
            ["true", "Only mine"],
          ],
          wanted.mine,
          filter("mine"),
        ),
    ),
    list,
  ];
}

/** Offers the names that fit what has been typed, since a mesh may have thousands. */
function agentFilter(value, onchange, signal) {
  const names = h("datalist", { id: "agent-names" });
  const offer = async (text) => {
    const found = await get("console/api/agents", { text, limit: 20 }, signal).catch(() => null);
    if (found)
      names.replaceChildren(...found.agents.map(({ name }) => h("option", { value: name })));
  };
  const box = searchBox("Agent", value, (text) => (onchange(text), offer(text)), signal);
  box.classList.add("short");
  box.querySelector("input").setAttribute("list", names.id);
  box.addEventListener("focusin", () => offer(""), { once: true });
  return [box, names];
}

function draw({ tasks, next, total }, filtered, pages, turnTo) {
  if (!tasks.length && !pages.length && !next) {
    if (filtered)
      return empty("search", "No task matches", "An id or an agent's name must be given in full.");
    return empty(
      "tasks",
      "No tasks yet",
      h("a", { href: to.try() }, "Send a message"),
      " to start one.",
    );
  }
  const before = pages.length * PAGE;
  const range =
    total > tasks.length ? `${number(before + 1)}–${number(before + tasks.length)} of ` : "";
  return [
    table(
      ["Task.main", "Agent.name.wide", "Caller.name.wide", "State", "Updated.right.wide"],
      tasks.map(row),
    ),
    pager(
      range + count(total, "task"),
      pages.length > 0 && (() => turnTo(pages.slice(0, -1))),
      next && (() => turnTo([...pages, next])),
    ),
  ];
}

function row({ id, agent, title, caller, state, updated, stale }) {
  const link = h(
    "a.cover",
    { href: to.task(id, agent), title: title || id },
    title.trim() || h("code", id),
  );
  return [
    [h(".clip", link), h(".narrow.muted.small.clip", agent, " · ", when(updated))],
    agent,
    h("span.muted", caller),
    [
      status(stateLabel(state)),
      stale && h("span.muted.small", { title: "Its agent did not answer" }, " when last seen"),
    ],
    h("span.muted", when(updated)),
  ];
}
