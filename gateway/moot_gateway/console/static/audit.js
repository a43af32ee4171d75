import { get } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { capital, number } from "./lib/format.js";
import { remember, to, turnedPages } from "./lib/routes.js";
import { watch } from "./lib/watch.js";
import { dialog, empty, facts, heading, pager, searchBox, select, table } from "./lib/widgets.js";

const PAGE = 50;
const COLUMNS = ["Time.wide", "Event.name.fill", "Caller.name.wide", "Agent.name.wide", "Outcome"];
const OUTCOMES = [
  ["", "Any outcome"],
  ["ok", "Done"],
  ["refused", "Refused"],
];

export function auditPage({ query, signal }) {
  const wanted = {
    caller: query.caller,
    agent: query.agent,
    event: query.event,
    outcome: query.outcome,
  };
  let pages = turnedPages();
  const turnTo = (marks) => {
    pages = marks;
    remember(to.audit(wanted), pages);
    list.reload();
    scrollTo(0, 0);
  };
  const filter = (name) => (value) => {
    wanted[name] = value;
    turnTo([]);
  };
  const list = watch({
    load: (signal) => load(wanted, pages.at(-1), signal),
    draw: (page) => draw(page, pages, turnTo),
    until: () => pages.length > 0,
    period: 5000,
    signal,
  });
  const boxes = ["caller", "agent", "event"].map((name) =>
    searchBox(capital(name), wanted[name], filter(name), signal),
  );
  for (const box of boxes) box.classList.add("short");
  return [
    heading("Audit", "Who did what, for whom, and how it ended. Latest first."),
    h(".toolbar", boxes, select("Outcome", OUTCOMES, wanted.outcome, filter("outcome"))),
    list,
  ];
}

/** The gateway's pages can be long. `next` is what is left of one, and where the one after begins. */
async function load(wanted, { rest = [], before } = {}, signal) {
  if (!rest.length) {
    const page = await get("admin/audit", { ...wanted, before }, signal);
    [rest, before] = [page.entries.reverse(), page.next];
  }
  return {
    entries: rest.slice(0, PAGE),
    next: (rest.length > PAGE || before) && { rest: rest.slice(PAGE), before },
  };
}

function draw({ entries, next }, pages, turnTo) {
  const advice = next
    ? "Older entries have not been searched yet."
    : "A name must be given in full.";
  return [
    entries.length
      ? table(COLUMNS, entries.map(row))
      : empty("audit", "No entries match", advice),
    pager(
      (pages.length > 0 || next) && `Page ${pages.length + 1}`,
      pages.length > 0 && (() => turnTo(pages.slice(0, -1))),
      next && (() => turnTo([...pages, next])),
    ),
  ];
}

const timeOf = (entry) =>
  new Date(entry.time * 1000).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "medium",
  });
const callerOf = ({ caller, user }) => (user ? `${caller} for ${user}` : caller || "unknown");

function outcomeOf({ outcome }) {
  if (outcome === "ok") return h("span.status.good", "Done");
  return h("span.status.bad", capital(outcome.toLowerCase().replaceAll("_", " ")));
}

function row(entry) {
  const attributes = {
    type: "button",
    "data-key": `${entry.time} ${entry.event}`,
    onclick: () => showEntry(entry),
  };
  return [
    h("span.muted.figures", timeOf(entry)),
    [
      h(
        ".clip",
        h("button.cover", attributes, entry.event),
        entry.count > 1 && h("span.muted", ` ×${number(entry.count)}`),
      ),
      h(".narrow.muted.small.clip", [callerOf(entry), entry.agent].filter(Boolean).join(" → ")),
      h(".narrow.muted.small.clip", timeOf(entry)),
    ],
    callerOf(entry),
    entry.agent,
    outcomeOf(entry),
  ];
}

function showEntry(entry) {
  const id = (value) => value && h("code", value);
  dialog(
    entry.event,
    entry.detail && h("p.verbatim", entry.detail),
    facts([
      ["Time", timeOf(entry)],
      ["Outcome", outcomeOf(entry)],
      ["Caller", callerOf(entry)],
      ["Agent", entry.agent],
      ["Recorded by", entry.service],
      ["From", id(entry.peer)],
      ["Task", entry.task && h("a", { href: to.task(entry.task, entry.agent) }, id(entry.task))],
      ["Trace id", id(entry.trace)],
      ["Credential id", id(entry.credential)],
    ]),
  );
}
