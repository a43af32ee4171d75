// Stacked bars, one for each day. Lengths across are percentages, so text keeps its size on a phone.

import { h, svg } from "../lib/dom.js";

const HEIGHT = 220;
const TICK = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const dayName = (day) =>
  new Date(day).toLocaleDateString(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

/** A step of 1, 2 or 5 times a power of ten, of which at most five reach `most`. */
function stepFor(most, isWhole) {
  const power = 10 ** Math.floor(Math.log10(most / 5));
  const step = [1, 2, 5, 10].map((each) => each * power).find((each) => each * 5 >= most);
  return isWhole ? Math.max(step, 1) : step;
}

/** Each of `series` has a `name` and one of its `values` for each day. Some value is above zero. */
export function chart(label, days, series, { format, isWhole }) {
  const sumOf = (some, n) => some.reduce((sum, { values }) => sum + values[n], 0);
  const most = Math.max(...days.map((_, n) => sumOf(series, n)));
  const step = stepFor(most, isWhole);
  const steps = Math.ceil(most / step);
  const y = (value) => HEIGHT * (1 - value / (step * steps));
  const x = (n) => `${(100 * n) / days.length}%`;

  const grid = Array.from({ length: steps + 1 }, (_, n) => [
    svg("line", { x2: "100%", y1: y(n * step), y2: y(n * step) }),
    svg("text", { x: -8, y: y(n * step) + 4, "text-anchor": "end" }, TICK.format(n * step)),
  ]);
  const bar = (day, n) =>
    series.map(({ name, values }, at) => {
      const top = y(sumOf(series.slice(0, at + 1), n));
      const box = { x: x(n + 0.14), width: x(0.72), y: top, height: HEIGHT - y(values[n]) };
      const title = svg("title", `${dayName(day)}, ${name}: ${format(values[n])}`);
      return values[n] > 0 && svg(`rect.series-${at}`, box, title);
    });
  const every = Math.ceil(days.length / 4);
  const date = (day, n) =>
    (days.length - 1 - n) % every === 0 &&
    svg("text", { x: x(n + 0.5), y: HEIGHT + 20, "text-anchor": "middle" }, dayName(day));
  const key = ({ name }, at) => h("li.row.nowrap", h(`span.dot.series-${at}`), h("span.clip", name));
  const attributes = { role: "img", "aria-label": label, height: HEIGHT };
  return h(
    "figure.chart.panel",
    h("ul.row.small", series.map(key)),
    svg("svg", attributes, grid, days.map(bar), days.map(date)),
  );
}
