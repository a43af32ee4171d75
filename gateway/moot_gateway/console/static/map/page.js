import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { remember, to } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import { empty, heading, linkButton, select, table } from "../lib/widgets.js";
import { graph } from "./graph.js";
import { edgeId } from "./layout.js";

const MOST_DRAWN = 40;
const PERIODS = [
  ["5", "Last 5 minutes"],
  ["15", "Last 15 minutes"],
  ["60", "Last hour"],
];

export function mapPage({ query, signal }) {
  const wanted = { around: query.around, minutes: query.minutes ?? "60" };
  let before = null;

  async function load(signal) {
    const map = await get("console/api/map", wanted, signal);
    const grew = (edge) => before && edge.calls > (before.get(edgeId(edge)) ?? 0);
    const lively = map.edges.filter(grew).map(edgeId);
    before = new Map(map.edges.map((edge) => [edgeId(edge), edge.calls]));
    return { ...map, lively };
  }

  const view = watch({ load, draw: (map) => draw(map, wanted), period: 2000, signal });
  const period = select("Period", PERIODS, wanted.minutes, (minutes) => {
    remember(to.map(Object.assign(wanted, { minutes })));
    before = null;
    view.reload();
  });
  const whole = session.me.operator
    ? "Who calls whom, as it happens. Choose an agent to see only its calls."
    : "Your own calls. An operator also sees those between agents.";
  const about = wanted.around ? ["Calls from and to ", agentLink(wanted.around), "."] : whole;
  const back = wanted.around && linkButton("Whole mesh", "", to.map({ minutes: wanted.minutes }));
  return [heading("Map", about, back, period), view];
}

const agentLink = (name) => h("a", { href: to.agent(name) }, name);

function draw({ edges, total, health, cut, lively }, { minutes }) {
  if (!edges.length) {
    const advice = [
      h("a", { href: to.try() }, "Send a message"),
      ", and its calls will appear here.",
    ];
    return empty("map", "No calls in this period", advice);
  }
  const drawn = edges.slice(0, MOST_DRAWN);
  const notes = [
    total > drawn.length && `The ${drawn.length} busiest of ${number(total)} pairs are drawn. `,
    total > edges.length && `The ${edges.length} busiest are listed. `,
    cut && "Only the latest 20,000 calls from outside the mesh are counted.",
  ].filter(Boolean);
  return [
    graph(drawn, health, new Set(lively), (around) => to.map({ around, minutes })),
    notes.length > 0 && h("p.muted", notes),
    table(["Caller.half", "Agent.half", "Calls.right", "Failed.right"], edges.map(row)),
  ];
}

function row({ caller, outside, callee, calls, failed }) {
  const percent = (100 * failed) / calls;
  const share = `${number(failed)} (${percent < 1 ? "<1" : Math.floor(percent)}%)`;
  return [
    outside ? [caller, h("span.muted.wide", " · from outside")] : agentLink(caller),
    agentLink(callee),
    number(calls),
    failed ? h("span.toned.bad", share) : h("span.muted", "0"),
  ];
}
