import { get, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { stateOf } from "../lib/lifecycle.js";
import { refill } from "../lib/refill.js";
import { remember, to } from "../lib/routes.js";
import { watch } from "../lib/watch.js";
import { avatar, button, heading, select, stateName } from "../lib/widgets.js";
import { composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { schemaOf } from "./schema.js";
import { showTurn } from "./turn.js";

const MOST_LISTED = 200;
const ROUTER = "The router passes each message to the agent that fits it best, and shows you why.";
const conversations = new Map(); // by agent; the router's under ""
let lastAgent = "";
let browsing = false; // Arrow keys on the agent picker open each agent in turn.

export function tryPage({ query, signal }) {
  const agent = (lastAgent = query.agent ?? (query.router ? "" : lastAgent));
  const load = async (signal) => {
    const [listed, one] = await Promise.all([
      get("console/api/agents", { limit: MOST_LISTED }, signal),
      agent && get(path`console/api/agents/${agent}`, {}, signal).catch(forgetAgent),
    ]);
    return { listed, card: one?.card };
  };
  return watch({ load, draw: (loaded) => chat(agent, loaded, query, signal), signal });
}

function forgetAgent(error) {
  lastAgent = "";
  throw error;
}

function chat(agent, { listed, card }, query, signal) {
  if (query.task || !conversations.has(agent)) renew(agent);
  const talk = conversations.get(agent);
  talk.streams = !card || Boolean(card.capabilities.streaming);
  const skills = card?.skills ?? [];
  let skill = skills.find((each) => each.id === query.skill || skills.length === 1)?.id ?? "";
  const box = composer(talk, () => skill, query.text);
  const [opening, log] = [h(".opening"), transcript(talk, agent, box, signal)];

  function useSkill(id) {
    skill = id;
    remember(address(agent, skill));
    box.useSchema(schemaOf(card, skill));
    fill(opening, welcome(agent, card, skill, box));
  }

  function restart() {
    renew(agent);
    dispatchEvent(new HashChangeEvent("hashchange"));
  }

  useSkill(skill);
  if (query.task) talk.open(query.task);
  const picker = agentPicker(agent, listed);
  if (browsing) queueMicrotask(() => picker.focus());
  else if (matchMedia("(pointer: fine)").matches) queueMicrotask(box.focus); // No keyboard pops up.
  browsing = false;
  const options = [["", "Any skill"], ...skills.map((each) => [each.id, each.name])];
  const controls = [
    picker,
    skills.length > 1 && select("Skill", options, skill, useSkill),
    button("New conversation", "", restart),
  ];
  return h(".chat", heading("Try", "", ...controls), log, opening, box.element);
}

const address = (agent, skill) => to.try({ agent, skill, router: agent ? "" : "1" });

function renew(agent) {
  conversations.get(agent)?.close();
  conversations.set(agent, new Conversation(agent));
}

function agentPicker(agent, { agents, total }) {
  const running = agents.filter((each) => each.health !== "down").map((each) => each.name);
  const names = [...new Set([agent, ...running])].filter(Boolean).sort();
  const options = [["", "Router"], ...names.map((name) => [name, name])];
  if (total > agents.length) options.unshift(["?", "Search all agents…"]);
  let byKey = false;
  const picker = select("Agent", options, agent, (name) => {
    browsing = byKey && name !== "?";
    location.hash = name === "?" ? to.agents() : address(name);
  });
  picker.addEventListener("keydown", () => (byKey = true));
  picker.addEventListener("pointerdown", () => (byKey = false));
  return picker;
}

function welcome(agent, card, skill, box) {
  const skills = (card?.skills ?? []).filter((each) => !skill || each.id === skill);
  const examples = skills
    .flatMap((each) => (each.examples ?? []).slice(0, skill ? 4 : 1))
    .slice(0, 4);
  return [
    avatar(agent || "router"),
    h("h2", agent ? `Talk to ${agent}` : "Ask the mesh"),
    h("p.muted", skill ? skills[0].description : (card?.description ?? ROUTER)),
    h(
      ".examples",
      examples.map((text) =>
        h("button", { type: "button", onclick: () => box.suggest(text) }, text),
      ),
    ),
  ];
}

/** Draws only the turns that changed, and no more often than the screen does. */
function transcript(talk, agent, box, signal) {
  const views = new Map();
  const changed = new Set(talk.turns);
  const list = h("ol.turns");
  const spoken = h("p.unseen", { role: "status" });
  let frame = 0;

  function draw() {
    // A button that is replaced while it is held down loses its click.
    frame = list.matches(":active") ? requestAnimationFrame(draw) : 0;
    if (frame || signal.aborted) return;
    const page = document.documentElement;
    let follows = page.scrollHeight - page.scrollTop - innerHeight < 120;
    for (const [turn, view] of views) {
      if (!talk.turns.includes(turn)) view.remove();
    }
    for (const turn of talk.turns) {
      if (!views.has(turn)) {
        list.append(views.set(turn, h("li.turn")).get(turn));
        follows = true;
      }
      if (changed.has(turn)) refill(views.get(turn), showTurn(turn, talk, agent));
    }
    changed.clear();
    box.update();
    const { task, busy } = talk.last ?? {};
    fill(spoken, task && !busy && stateName(stateOf(task)));
    if (follows && talk.last) scrollTo(0, page.scrollHeight);
  }

  talk.onchange = (turn) => {
    if (signal.aborted) return;
    if (!views.has(turn)) changed.add(talk.turns.at(-2)); // Its buttons are spent.
    changed.add(turn);
    frame ||= requestAnimationFrame(draw);
  };
  talk.onchange(talk.last);
  return [spoken, list];
}
