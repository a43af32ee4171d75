import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { STATES } from "../lib/lifecycle.js";
import { remember, to, turnedPages } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import {
  button,
  empty,
  heading,
  notice,
  pager,
  searchBox,
  select,
  stateName,
  status,
  table,
  when,
} from "../lib/widgets.js";
import { actOnAll, CANCEL, RESUME, RETRY } from "./acts.js";
import { loadPage } from "./pages.js";
import { standing, waitOf } from "./waits.js";

const MOST_COUNTED = 1000; // by each store, unless the filters are only an agent and an A2A state
const STATE_CHOICES = [
  ["", "Any state"],
  ["unfinished", "Unfinished"],
  ["held", "Held"],
  ["suspended", "Sleeping or waiting"],
  ["stranded", "Stranded"],
  ["undelivered", "With undelivered messages"],
  ...STATES.map((state) => [state, stateName(state)]),
];
const CALLER_CHOICES = [
  ["", "Any caller"],
  ["true", "Only mine"],
];

export function tasksPage({ query, signal }) {
  const { everyone } = session.me;
  const { words, id, agent, user, state, mine } = query;
  const wanted = { words, id, agent, user, state, mine };
  const filters = () => ({ ...wanted, state: "", status: wanted.state });
  const acts = h(".toolbar.acts");
  let pages = turnedPages(); // The places that led here, as `loadPage` takes them.

  function turnTo(places) {
    pages = places;
    remember(to.tasks(wanted), pages);
    list.reload();
    scrollTo(0, 0);
  }

  const filter = (name) => (value) => {
    wanted[name] = value;
    offerActs();
    turnTo([]);
  };

  /** An act on many tasks needs a filter, so that no slip reaches the whole mesh. */
  function offerActs() {
    const offer = (act) =>
      act.selects(wanted.state) &&
      button(`${act.verb} all…`, "", () => actOnAll(act, filters(), list.reload), "small");
    const isFiltered = Object.values(wanted).some(Boolean);
    fill(acts, everyone && isFiltered && [RESUME, RETRY, CANCEL].map(offer));
  }

  const list = watch({
    async load(signal) {
      const isNew = pages.length > 0 && !pages.at(-1).rows;
      const page = await loadPage(filters(), pages.at(-1), signal);
      if (isNew && !signal.aborted) remember(to.tasks(wanted), pages);
      return { ...page, tasks: page.tasks.map((task) => ({ ...task, wait: waitOf(task) })) };
    },
    draw: (page) => [warnings(page), draw(page, wanted, pages, turnTo)],
    period: 3000,
    signal,
  });
  offerActs();
  const agents = async (text) =>
    (await get("console/api/agents", { text, limit: 20 }, signal)).agents.map(({ name }) => name);
  let known;
  const users = async () => (await (known ??= get("usage", lastMonth(), signal))).rows.map(nameOf);
  const ids = searchBox("Task or context id", wanted.id, filter("id"), signal);
  ids.classList.add("short", "ids");
  return [
    heading("Tasks", `${everyone ? "Everyone's" : "Your"} tasks, latest change first.`),
    h(
      ".toolbar.task-filters",
      searchBox("Words of the request", wanted.words, filter("words"), signal),
      ids,
      nameFilter("Agent", wanted.agent, filter("agent"), agents, signal),
      everyone && nameFilter("User", wanted.user, filter("user"), users, signal),
      select("State", STATE_CHOICES, wanted.state, filter("state")),
      everyone && select("Caller", CALLER_CHOICES, wanted.mine, filter("mine")),
    ),
    acts,
    list,
  ];
}

const nameOf = (row) => row.user;
const lastMonth = () => ({ since: new Date(Date.now() - 30 * 864e5).toISOString().slice(0, 10) });

/** Offers the names that fit what has been typed, since a mesh may have thousands. */
function nameFilter(label, value, onchange, find, signal) {
  const names = h("datalist", { id: `${label.toLowerCase()}-names` });
  const offer = async (text) => {
    const found = await find(text).catch(() => null);
    if (found) names.replaceChildren(...found.map((name) => h("option", { value: name })));
  };
  const box = searchBox(label, value, (text) => (onchange(text), offer(text)), signal);
  box.classList.add("short");
  box.querySelector("input").setAttribute("list", names.id);
  box.addEventListener("focusin", () => offer(""), { once: true });
  return [box, names];
}

function warnings({ unreachable, indexing }) {
  const some = (names) =>
    names.slice(0, 5).join(", ") + (names.length > 5 ? ` and ${names.length - 5} more` : "");
  return [
    unreachable.length > 0 &&
      notice("warn", `No answer came from ${some(unreachable)}, so tasks may be missing.`),
    indexing.length > 0 &&
      notice("warn", `Older tasks of ${some(indexing)} cannot be found by their words yet.`),
  ];
}

function draw({ tasks, next, total }, wanted, pages, turnTo) {
  if (!tasks.length && !pages.length && !next) {
    if (Object.values(wanted).some(Boolean))
      return empty("search", "No task matches", "Words, ids and names must be given in full.");
    return empty(
      "tasks",
      "No tasks yet",
      h("a", { href: to.try() }, "Send a message"),
      " to start one.",
    );
  }
  const before = pages.at(-1)?.before ?? 0;
  const end = before + tasks.length;
  // Rows are numbered only while the numbers agree with the total.
  const agrees = tasks.length > 0 && (next ? end < total : end === total);
  const range = agrees ? `${number(before + 1)}–${number(end)} of ` : `Page ${pages.length + 1} · `;
  const { agent, state, ...others } = wanted;
  const isExact = !Object.values(others).some(Boolean) && (!state || STATES.includes(state));
  const bound = total >= MOST_COUNTED && !isExact ? "at least " : "";
  return [
    tasks.length
      ? table(
          ["Task.main", "Agent.name.wide", "Caller.name.wide", "State", "Updated.right.wide"],
          tasks.map(row),
        )
      : empty("tasks", "No further tasks", "Those that have changed are on the first page."),
    pager(
      (next || pages.length ? range : "") + bound + count(total, "task"),
      pages.length > 0 && (() => turnTo(pages.slice(0, -1))),
      next && (() => turnTo([...pages, { token: next, before: end }])),
    ),
  ];
}

function row(task) {
  const { id, agent, title, caller, updated, stale, wait } = task;
  const link = h(
    "a.cover",
    { href: to.task(id, agent), title: [title || id, wait].filter(Boolean).join("\n") },
    title.trim() || h("code", id),
  );
  return [
    [
      h(".clip", link),
      wait && h(".wait.muted.small", wait),
      h(".narrow.muted.small.clip", agent, " · ", when(updated)),
    ],
    agent,
    h("span.muted", caller),
    [
      status(standing(task)),
      stale && h("span.muted.small", { title: "Its agent did not answer" }, " when last seen"),
    ],
    h("span.muted", when(updated)),
  ];
}
