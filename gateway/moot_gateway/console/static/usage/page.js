import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital, number, span } from "../lib/format.js";
import { remember, to } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import { empty, facts, heading, linkButton, notice, select, table } from "../lib/widgets.js";
import { chart, dayName } from "./chart.js";

const DAY = 86_400_000;
const MOST_SERIES = 6;
const MOST_ROWS = 100;
const COLUMNS = ["user", "agent", "model"];
const UNITS = ["tokens", "cost", "tasks"];
const PERIODS = [["", "This month"], ...["7", "30", "90"].map((n) => [n, `Last ${n} days`])];
const MONEY = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 9 });

const amount = (unit, value) => (unit === "cost" ? MONEY.format(value) : number(value));
const dayOf = (time) => new Date(time).toISOString().slice(0, 10);
const nameOf = (name, column) => name || `(no ${column})`;
const oneOf = (choices, value) => (choices.includes(value) ? value : choices[0]);

export function usagePage({ query, signal }) {
  const { operator } = session.me;
  const columns = operator ? COLUMNS : COLUMNS.slice(1);
  const { user, agent, model } = query;
  const filters = { user, agent, model };
  const periods = PERIODS.map(([days]) => days);
  const [by, unit] = [oneOf(columns, query.by), oneOf(UNITS, query.unit)];
  const wanted = { by, unit, days: oneOf(periods, query.days), ...filters };
  const choose = (name) => (value) => {
    wanted[name] = value;
    remember(to.usage(wanted));
    view.reload();
  };
  let isTableOpen = false;
  const view = watch({
    async load(signal) {
      const since = wanted.days && dayOf(Date.now() - (wanted.days - 1) * DAY);
      const report = (by) => get("usage", { ...filters, since, by }, signal);
      const [daily, totals] = await Promise.all([report(`day,${wanted.by}`), report(wanted.by)]);
      return { daily, totals };
    },
    draw({ daily, totals }) {
      const ontoggle = ({ target }) => (isTableOpen = target.open);
      const { unreachable, total, rows, quotas } = totals;
      const ranked = rows.toSorted((a, b) => b[wanted.unit] - a[wanted.unit]);
      return [
        unreachable.length > 0 &&
          notice("warn", `No answer came from ${unreachable.join(", ")}, so figures are missing.`),
        narrowings(wanted),
        facts(UNITS.map((unit) => [capital(unit), h("span.total", amount(unit, total[unit]))])),
        overTime(daily, ranked, wanted, { open: isTableOpen, ontoggle }),
        rows.length > 0 && breakdown(ranked, wanted, columns),
        quotas.length > 0 && quotaList(quotas),
      ];
    },
    period: 15_000,
    signal,
  });
  const units = UNITS.map((each) => [each, capital(each)]);
  const splits = columns.map((each) => [each, `By ${each}`]);
  return [
    heading("Usage", `What ${operator ? "everyone has" : "you have"} used. Days are those of UTC.`),
    h(
      ".toolbar",
      select("Measure", units, unit, choose("unit")),
      select("Split", splits, by, choose("by")),
      select("Period", PERIODS, wanted.days, choose("days")),
    ),
    view,
  ];
}

/** The filters that are on, each as a link that takes it off. */
function narrowings(wanted) {
  const link = (column) => {
    const label = h("span.clip", `Only ${column} ${wanted[column]}`);
    return linkButton(label, "close", to.usage({ ...wanted, [column]: "" }), "small");
  };
  const links = COLUMNS.filter((column) => wanted[column]).map(link);
  return links.length > 0 && h(".row", links);
}

function overTime({ since, until, rows }, ranked, { by, unit }, disclosure) {
  const length = (Date.parse(until) - Date.parse(since)) / DAY + 1;
  const days = Array.from({ length }, (_, n) => dayOf(Date.parse(since) + n * DAY));
  const used = rows.filter((row) => row[unit] > 0);
  if (!used.length) return empty("usage", `No ${unit} in this period`, "Try another measure or period.");
  const names = ranked.filter((row) => row[unit] > 0).map((row) => row[by]);
  const own = names.slice(0, names.length > MOST_SERIES ? MOST_SERIES - 1 : MOST_SERIES);
  const labels = own.map((name) => nameOf(name, by));
  if (names.length > own.length) labels.push(`${number(names.length - own.length)} others`);
  const series = labels.map((name) => ({ name, values: days.map(() => 0) }));
  for (const row of used)
    series.at(own.indexOf(row[by])).values[days.indexOf(row.day)] += Number(row[unit]);

  const format = (value) => amount(unit, value);
  const label = `${capital(unit)} for each day, by ${by}. The table below has the figures.`;
  // A name may hold a dot, which `table` would take for a class.
  const head = ["Day", ...labels].map((name, n) =>
    h(n ? "th.right" : "th", { scope: "col" }, name),
  );
  const line = (day, n) =>
    h(
      "tr",
      h("th", { scope: "row" }, dayName(day)),
      series.map(({ values }) => h("td.right", format(values[n]))),
    );
  const figures = h("table.list", h("thead", h("tr", head)), h("tbody", days.map(line)));
  return h(
    ".stack.tight",
    chart(label, days, series, { format, isWhole: unit !== "cost" }),
    h(
      "details.daily",
      disclosure,
      h("summary", "The chart as a table"),
      h(".panel.scroll", { tabindex: 0, role: "group", "aria-label": "Each day" }, figures),
    ),
  );
}

/** A name leads to its own usage, split by the next column. */
function breakdown(rows, wanted, columns) {
  const { by } = wanted;
  const next = columns.find((each) => each !== by && !wanted[each]) ?? by;
  const line = (row) => [
    row[by]
      ? h("a.cover", { href: to.usage({ ...wanted, [by]: row[by], by: next }) }, row[by])
      : h("span.muted", nameOf("", by)),
    ...["tasks", "delegated", "tokens", "cost"].map((unit) => amount(unit, row[unit])),
  ];
  const head = ["Tasks.right", "Delegated.right.wide", "Tokens.right", "Cost.right"];
  return [
    table([`${capital(by)}.main`, ...head], rows.slice(0, MOST_ROWS).map(line)),
    rows.length > MOST_ROWS && h("p.muted.small", `The top ${MOST_ROWS} of ${number(rows.length)}.`),
  ];
}

function quotaList(quotas) {
  const shareOf = ({ used, limit }) => (limit > 0 ? Math.min(used / limit, 1) : 1);
  const item = (each) => {
    const { quota, user, group, per, unit, limit, used, resets } = each;
    const share = shareOf(each);
    const tone = share >= 1 ? "bad" : share >= 0.8 ? "warn" : "good";
    const limited = `${amount(unit, limit)} ${unit === "cost" ? "in cost" : unit} a ${per}`;
    return h(
      `li.panel.stack.tight.${tone}`,
      h(
        ".row.nowrap",
        h("strong.grow.verbatim", user || `group:${group}`, h("span.muted", ` · ${quota}`)),
        share >= 1 && h("span.status", "Used up"),
      ),
      h("span.track", { vars: { share } }),
      h("p.small", `${amount(unit, used)} of ${limited}`),
      h("p.small.muted", `Resets in ${span(Date.parse(resets) - Date.now())}`),
    );
  };
  const fullest = quotas.toSorted((a, b) => shareOf(b) - shareOf(a)).slice(0, MOST_ROWS);
  return h(
    "section.stack.tight",
    h("h2", "Quotas"),
    h("ul.quotas", fullest.map(item)),
    quotas.length > MOST_ROWS &&
      h("p.muted.small", `The fullest ${MOST_ROWS} of ${number(quotas.length)}.`),
  );
}
