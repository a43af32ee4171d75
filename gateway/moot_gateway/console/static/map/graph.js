import { h, svg } from "../lib/dom.js";
import { clip, count, number } from "../lib/format.js";
import { iconPath } from "../lib/icons.js";
import { toneOf } from "../lib/widgets.js";
import { edgeId, layOut, NODE } from "./layout.js";

const HALF = NODE.width / 2;
const LETTER = { width: 6, height: 15 }; // of a label, roughly
const MOST_LABELLED = 16; // With more lines, a count shows only while its line is pointed at.

/** `lively` holds the ids of the edges that had calls just now. */
export function graph(edges, health, lively, linkTo) {
  const { nodes, links, width, height } = layOut(edges);
  const most = Math.max(...edges.map((edge) => edge.calls));
  const rise = ({ from, to }) => Math.abs(to.y - from.y);
  links.sort((a, b) => rise(a) - rise(b)); // A level line has the fewest places for its label.
  const labels = [];
  const lines = links.map((link) => line(link, most, lively.has(edgeId(link.edge)), labels));
  const light = (node) => {
    picture.classList.toggle("picking", Boolean(node));
    links.forEach(({ from, to }, n) =>
      lines[n].classList.toggle("picked", from === node || to === node),
    );
  };
  const boxes = nodes.map((node) => box(node, links, health[node.name], linkTo, light));
  const picture = svg(
    `svg.graph.${links.length > MOST_LABELLED ? "dense" : ""}`,
    {
      viewBox: `0 0 ${width} ${height}`,
      vars: { width: `${width}px` },
      role: "group",
      "aria-label": "Who calls whom",
    },
    lines.toSorted((a, b) => a.matches(".failing") - b.matches(".failing")), // Those lie on top.
    boxes,
  );
  return h(".panel.scroll.canvas", picture);
}

function box(node, links, health, linkTo, light) {
  const total = (end) =>
    links.reduce((sum, link) => sum + (link[end] === node ? link.edge.calls : 0), 0);
  const calls = total("to")
    ? `took ${count(total("to"), "call")}`
    : `made ${count(total("from"), "call")}`;
  const about = node.outside || health === "healthy" ? calls : health;
  const [on, off] = [() => light(node), () => light(null)];
  return svg(
    node.outside ? "g.node.outside" : `a.node.${toneOf(health)}`,
    {
      href: node.outside ? null : linkTo(node.name),
      transform: `translate(${node.x - HALF} ${node.y - NODE.height / 2})`,
      onpointerenter: on,
      onpointerleave: off,
      onfocus: node.outside ? null : on,
      onblur: node.outside ? null : off,
    },
    svg("title", node.name),
    svg("rect", { ...NODE, rx: node.outside ? NODE.height / 2 : 9 }),
    node.outside
      ? svg("g.icon", { transform: "translate(11 13) scale(0.9)" }, iconPath("person"))
      : svg("circle", { cx: 19, cy: 22, r: 4 }),
    svg("text.name", { x: 34, y: 19 }, clip(node.name, 15)),
    svg("text.about", { x: 34, y: 34 }, about),
  );
}

function line({ edge, points, back }, most, lively, labels) {
  const { d, tip, spots } = points.length === 1 ? loop(points[0]) : curve(points, back);
  const weight = 1.25 + 2.75 * Math.sqrt(edge.calls / most);
  const calls = number(edge.calls);
  const failed = edge.failed ? ` (${number(edge.failed)} failed)` : "";
  const size = { width: (calls + failed).length * LETTER.width + 4, height: LETTER.height };
  const label = freeSpot(spots, size.width, labels);
  return svg(
    `g.edge.${edge.failed ? "failing" : ""}.${lively ? "lively" : ""}`,
    { vars: { weight } },
    svg("title", `${edge.caller} → ${edge.callee}`),
    svg("path.wire", { d }),
    svg("path.flow", { d }),
    svg("path.tip", { d: "M0 0l-9-4.5v9z", transform: tip }),
    svg("rect", { ...size, x: label.x - size.width / 2, y: label.y - size.height / 2, rx: 7 }),
    svg("text", label, calls, failed && svg("tspan.failed", failed)),
  );
}

/** The first of the spots where a label would cover none of those in `taken`, which it joins. */
function freeSpot(spots, width, taken) {
  const covers = (spot, other) =>
    Math.abs(spot.y - other.y) < LETTER.height &&
    Math.abs(spot.x - other.x) < (width + other.width) / 2;
  const spot = spots.find((each) => !taken.some((other) => covers(each, other))) ?? spots[0];
  taken.push({ ...spot, width });
  return spot;
}

/** A call that runs back is drawn lower, so that it does not hide the one that runs forth. */
function curve(points, back) {
  const [first, last] = [points[0], points.at(-1)];
  const y = (point) => point.y + (back && (point === first || point === last) ? 14 : 0);
  let x = first.x + HALF + (back ? 8 : 0);
  let d = `M${x} ${y(first)}`;
  points.slice(1).forEach((point, n) => {
    const end = point.x - HALF - (point === last && !back ? 8 : 0);
    const middle = (x + end) / 2;
    d += `C${middle} ${y(points[n])} ${middle} ${y(point)} ${end} ${y(point)}`;
    if (point !== last) d += `H${(x = point.x + HALF)}`;
  });
  const tip = back
    ? `translate(${first.x + HALF} ${y(first)}) rotate(180)`
    : `translate(${last.x - HALF} ${y(last)})`;
  const lane = points.length > 2 && points[1];
  const [left, across] = [first.x + HALF, last.x - first.x - NODE.width];
  const along = (t) => ({
    x: left + across * (1.5 * t * (1 - t) + t ** 3),
    y: y(first) + (y(last) - y(first)) * t * t * (3 - 2 * t),
  });
  const spots = lane ? [{ x: lane.x, y: lane.y }] : [0.5, 0.68, 0.32, 0.8, 0.2].map(along);
  return { d, tip, spots };
}

function loop({ x, y }) {
  const top = y - NODE.height / 2;
  return {
    d: `M${x + 24} ${top}c0-20 36-20 36-7`,
    tip: `translate(${x + 60} ${top}) rotate(90)`,
    spots: [{ x: x - 24, y: top - 10 }],
  };
}
