import { get } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { capital, number } from "./lib/format.js";
import { remember, to, turnedPages } from "./lib/routes.js";
import { watch } from "./lib/watch.js";
import { dialog, empty, facts, heading, pager, searchBox, select, table } from "./lib/widgets.js";

const PAGE = 50;
const SLOW = 1000; // ms; a search that reads this much of the trail is not repeated unasked
const PERIODS = [
  ["", "Any time"],
  ["15", "Last 15 minutes"],
  ["60", "Last hour"],
  ["1440", "Last 24 hours"],
  ["10080", "Last 7 days"],
  ["range", "Between…"],
];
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
    minutes: query.minutes,
    since: query.since,
    until: query.until,
  };
  let isSlow = false;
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
    async load(signal) {
      const began = performance.now();
      const page = await load(wanted, pages.at(-1), signal);
      isSlow = performance.now() - began > SLOW && Object.values(wanted).some(Boolean);
      return page;
    },
    draw: (page) => draw(page, wanted, pages, turnTo),
    until: () => pages.length > 0 || isSlow,
    period: 5000,
    signal,
  });
  const boxes = ["caller", "agent", "event"].map((name) =>
    searchBox(capital(name), wanted[name], filter(name), signal),
  );
  for (const box of boxes) box.classList.add("short");
  const range = h(".toolbar.range");
  const showRange = (isOn) =>
    fill(
      range,
      isOn && [
        timeField("From", wanted.since, filter("since")),
        timeField("Until", wanted.until, filter("until")),
      ],
    );
  const period = wanted.since || wanted.until ? "range" : wanted.minutes;
  const choosePeriod = (chosen) => {
    Object.assign(wanted, { minutes: chosen === "range" ? "" : chosen, since: "", until: "" });
    showRange(chosen === "range");
    turnTo([]);
  };
  showRange(period === "range");
  return [
    heading("Audit", "Who did what, for whom, and how it ended. Latest first."),
    h(
      ".toolbar",
      boxes,
      select("Outcome", OUTCOMES, wanted.outcome, filter("outcome")),
      select("Period", PERIODS, period, choosePeriod),
    ),
    range,
    list,
  ];
}

/** It shows local time, and gives Unix seconds, so that a link means the same in any time zone. */
function timeField(label, seconds, onchange) {
  const moment = new Date(seconds ? seconds * 1000 : NaN);
  const value = new Date(moment - moment.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 16);
  const input = h("input", {
    type: "datetime-local",
    max: "9999-12-31T23:59",
    value,
    onchange: () => onchange(input.value && String(new Date(input.value) / 1000)),
  });
  return h("label.field", h("span", label), input);
}

function load({ minutes, since, ...filters }, before, signal) {
  if (minutes) since = Date.now() / 1000 - minutes * 60;
  return get("admin/audit", { ...filters, since, before, limit: PAGE }, signal);
}

function advice({ caller, agent, event, since, until }) {
  if (since && until && +until <= +since) return "“Until” must be later than “From”.";
  return caller || agent || event ? "A name must be given in full." : "Try another filter.";
}

function draw({ entries, next }, wanted, pages, turnTo) {
  return [
    entries.length
      ? table(COLUMNS, entries.toReversed().map(row))
      : empty("audit", "No entries match", advice(wanted)),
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
