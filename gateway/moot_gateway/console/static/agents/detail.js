import { get, path } from "../lib/api.js";
import { fill, h, outLink } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { showJson } from "../lib/parts.js";
import { refill } from "../lib/refill.js";
import { backTo, remember, to } from "../lib/routes.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import {
  avatar,
  empty,
  facts,
  linkButton,
  notice,
  status,
  table,
  tabs,
  when,
} from "../lib/widgets.js";
import { fieldsOf, schemaOf } from "../try/schema.js";
import { cardHistory } from "./history.js";
import { trust } from "./list.js";

export function agentPage({ id: name, query, signal }) {
  let tab = query.tab;
  let latest, shown, reading;
  const body = h("");
  const instances = h("");
  // A panel stops loading when another is opened.
  const panel = (make) => () => {
    reading?.abort();
    reading = new AbortController();
    return make(AbortSignal.any([signal, reading.signal]));
  };
  const panels = {
    Skills: panel(() => skills(name, latest.card)),
    Instances: panel(() => instances),
    Card: panel((signal) => servedCard(latest, signal)),
    History: panel((signal) => cardHistory(name, signal)),
  };
  const noteTab = (chosen) => remember(`${to.agent(name)}?tab=${(tab = chosen)}`);

  function draw(agent) {
    latest = agent;
    fill(instances, instanceTable(agent.instances));
    // What is being read is left alone unless the card has changed, or the agent came or went.
    if (shown !== (shown = JSON.stringify([agent.card, agent.summary.health === "down"])))
      refill(body, tabs(panels, tab, noteTab));
    return [header(agent), body];
  }

  const load = (signal) => get(path`console/api/agents/${name}`, {}, signal);
  return [
    h("a.back", { href: backTo("agents") }, "Agents"),
    watch({ load, draw, period: 4000, signal }),
  ];
}

function header({ summary, card, url, problem }) {
  const { name, health } = summary;
  const actions = h(
    ".row",
    linkButton("Calls", "map", to.map({ around: name })),
    linkButton("Tasks", "tasks", to.tasks({ agent: name })),
    linkButton("Try it", "try", to.try({ agent: name }), "primary"),
  );
  return [
    h(
      "header.heading",
      h(".row.nowrap.large", avatar(name), h("h1", name), status(health)),
      actions,
    ),
    problem && notice("bad", problem),
    h("p.lead", card.description),
    facts([
      ["Trust", trust(summary)],
      ["Version", card.version],
      ["Instances", String(summary.instances)],
      ["Kind", summary.foreign && "Another vendor's"],
      ["Provider", card.provider && outLink(card.provider.url, card.provider.organization)],
      ["Documentation", card.documentationUrl && outLink(card.documentationUrl, "Open")],
      ["Address", h("code", url)],
    ]),
  ];
}

function skills(agent, card) {
  if (!card.skills.length) return empty("agents", "No skills", "Its card lists none.");
  return h(
    "ul.skills.panel",
    card.skills.map((skill) => skillItem(agent, card, skill)),
  );
}

function skillItem(agent, card, skill) {
  const trying = (text) => to.try({ agent, skill: skill.id, text });
  const inputs = fieldsOf(schemaOf(card, skill.id));
  const examples = (skill.examples ?? []).slice(0, 3);
  return h(
    "li.stack.tight",
    h(
      ".row",
      h("h2", skill.name),
      skill.id !== skill.name && h("code.muted", skill.id),
      h(
        ".chips.grow",
        skill.tags.filter((tag) => tag !== skill.id).map((tag) => h("span.chip", tag)),
      ),
    ),
    linkButton("Try", "", trying(), "small.try"),
    h("p.verbatim", skill.description),
    inputs.length > 0 &&
      h(
        "p.muted.small",
        `${count(inputs.length, "input")}: `,
        h("code", inputs.map((each) => each.name).join(", ")),
      ),
    examples.length > 0 &&
      h(
        ".examples",
        examples.map((text) => h("a", { href: trying(text) }, text)),
      ),
  );
}

function instanceTable(instances) {
  if (!instances.length) {
    if (!session.me.operator) return empty("warning", "No instance is running");
    return empty(
      "warning",
      "No instance is running",
      h("code", "moot status"),
      " and ",
      h("code", "moot logs"),
      " say why.",
    );
  }
  const rows = instances.map((each) => [
    h("code", each.url || "through the gateway"),
    status(each.ejected ? "failing" : "healthy"),
    each.version,
    when(each.since * 1000),
    each.inFlight,
  ]);
  const columns = [
    "Address.main",
    "Health",
    "Version.name.wide",
    "Joined.wide",
    "Open requests.right.wide",
  ];
  return table(columns, rows);
}

/** The gateway serves a signed card only for an agent that is running. */
function servedCard({ summary, card }, signal) {
  if (summary.health === "down") return showJson(card);
  const load = (signal) =>
    get(path`agents/${summary.name}/.well-known/agent-card.json`, {}, signal);
  return watch({ load, draw: showJson, signal });
}
