import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { remember, to } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import {
  avatar,
  empty,
  heading,
  meter,
  notice,
  pager,
  searchBox,
  select,
  status,
} from "../lib/widgets.js";

const PAGE = 48;
const FILTERS = [
  ["", "All agents"],
  ["healthy", "Healthy"],
  ["unwell", "Needing attention"],
  ["unverified", "Unverified"],
];

export function agentsPage({ query, signal }) {
  const wanted = { text: query.text, show: query.show, offset: Number(query.offset) || 0 };
  const change = (values) => {
    remember(to.agents(Object.assign(wanted, { offset: 0 }, values)));
    list.reload();
    scrollTo(0, 0);
  };
  async function load(signal) {
    const page = await get("console/api/agents", { ...wanted, limit: PAGE }, signal);
    if (page.agents.length || !wanted.offset) return page;
    remember(to.agents(Object.assign(wanted, { offset: 0 }))); // The list has become shorter.
    return load(signal);
  }
  const list = watch({
    load,
    draw: (page) => draw(page, wanted, change),
    period: 4000,
    signal,
  });
  return [
    heading("Agents", "Everything in this mesh that you may call."),
    h(
      ".toolbar",
      searchBox("Search by name or by need", wanted.text, (text) => change({ text }), signal),
      select("Show", FILTERS, wanted.show, (show) => change({ show })),
    ),
    list,
  ];
}

function draw({ agents, total, health, method }, { text, offset }, change) {
  if (!Object.keys(health).length) return noAgents();
  if (!total) return empty("search", "No agent matches", "Try other words, or another filter.");
  const end = offset + agents.length;
  const range = total > agents.length ? `${number(offset + 1)}–${number(end)} of ` : "";
  const order = text ? `, ranked by ${method === "semantic" ? "meaning" : "words"}` : "";
  const unwell = ["degraded", "failing", "down"].filter((state) => health[state]);
  const trouble = text ? [] : unwell.map((state) => ` · ${number(health[state])} ${state}`);
  return [
    !offset && agents[0].unsure && notice("warn", "No agent is a sure match. These come nearest."),
    h("ul.agents", agents.map(card)),
    pager(
      [range, count(total, "agent"), order, trouble],
      offset > 0 && (() => change({ offset: Math.max(offset - PAGE, 0) })),
      end < total && (() => change({ offset: end })),
    ),
  ];
}

/** Where there is a policy, only an operator can tell that there are no agents at all. */
function noAgents() {
  if (session.me.closed && !session.me.operator) {
    const advice = "Ask whoever runs this mesh to give you access to one.";
    return empty("agents", "No agents that you may call", advice);
  }
  const advice = [
    "Add one to moot.toml and run ",
    h("code", "moot up"),
    ", or bring another vendor's with ",
  ];
  return empty("agents", "No agents yet", advice, h("code", "moot register"), ".");
}

function card(agent) {
  const more = agent.skillCount - agent.skills.length;
  const { score, unsure } = agent;
  return h(
    `li.agent.panel.${agent.health}`,
    h(
      ".row.nowrap",
      avatar(agent.name),
      h("h2.grow.clip", h("a.cover", { href: to.agent(agent.name) }, agent.name)),
      status(agent.health),
    ),
    h("p.about", agent.description),
    h(
      ".chips",
      unsure && h("span.chip.toned.warn", "Unsure match"),
      agent.skills.map((name, n) => h(`span.chip.${score && !unsure && !n ? "lit" : ""}`, name)),
      more > 0 && h("span.chip.bare", `+${more}`),
    ),
    h(
      "footer.row.nowrap",
      agent.health !== "down" && [trust(agent), h("span", count(agent.instances, "instance"))],
      h("span.grow"),
      score == null ? h("span.clip", agent.version) : meter(score),
    ),
  );
}

export function trust({ verified }) {
  const title = verified
    ? "Its card is signed by a key that the operator trusts"
    : "Its card is not signed by a key that the operator trusts";
  const kind = verified ? "verified" : "unverified";
  return h(`span.trust.${kind}`, { title }, icon(kind), verified ? "Verified" : "Unverified");
}
