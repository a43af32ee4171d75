import { get, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { standingOf } from "../lib/lifecycle.js";
import { refill } from "../lib/refill.js";
import { remember, to } from "../lib/routes.js";
import { watch } from "../lib/watch.js";
import { avatar, button, heading, select, stateName } from "../lib/widgets.js";
import { composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { showEarlier } from "./earlier.js";
import { keep, recall } from "./saved.js";
import { schemaOf } from "./schema.js";
import { showTurn } from "./turn.js";

const MOST_LISTED = 200;
const LOOK_AGAIN = 10_000; // ms between looks at whether a question is still open
const TIME_TO_SEE = 600; // ms for which a question that follows another takes no answer
const ROUTER = "The router passes each message to the agent that fits it best, and shows you why.";
const conversations = new Map(); // by agent; the router's under ""
let browsing = false; // Arrow keys on the agent picker open each agent in turn.

export function tryPage({ query, signal }) {
  const agent = query.agent ?? (query.router || query.context ? "" : (recall("agent") ?? ""));
  keep(agent, "agent");
  let talk;
  const load = async (signal) => {
    const [listed, one] = await Promise.all([
      get("console/api/agents", { limit: MOST_LISTED }, signal),
      agent && get(path`console/api/agents/${agent}`, {}, signal).catch(forgetAgent),
    ]);
    talk = await conversation(agent, one?.card, query, signal);
    return { listed, card: one?.card };
  };
  return watch({ load, draw: (loaded) => chat(talk, loaded, query, signal), signal });
}

function forgetAgent(error) {
  keep("", "agent");
  throw error;
}

/** The conversation that the address names, or else the one that was last open with the agent. */
async function conversation(agent, card, query, signal) {
  const open = conversations.get(agent);
  const contextId = query.context ?? open?.contextId ?? recall("context", agent) ?? "";
  if (open?.contextId === contextId && !query.task) return open;
  const talk = new Conversation(agent, contextId);
  talk.streams = !card || Boolean(card.capabilities.streaming);
  await talk.restore(query.task);
  if (signal.aborted) talk.close();
  else {
    open?.close();
    conversations.set(agent, talk);
  }
  return talk;
}

function chat(talk, { listed, card }, query, signal) {
  const { agent } = talk;
  const skills = card?.skills ?? [];
  let skill = skills.find((each) => each.id === query.skill || skills.length === 1)?.id ?? "";
  const box = composer(talk, () => skill, query.text);
  const [opening, log] = [h(".opening"), transcript(talk, box, noteAddress, signal)];
  let noted;

  function noteAddress() {
    const now = address(agent, skill, talk.contextId);
    keep(talk.contextId, "context", agent);
    if (now !== noted && !signal.aborted) remember((noted = now));
  }

  function useSkill(id) {
    skill = id;
    noteAddress();
    box.useSchema(schemaOf(card, skill));
    fill(opening, welcome(agent, card, skill, box));
  }

  function restart() {
    talk.close();
    conversations.delete(agent);
    keep("", "context", agent);
    keep(undefined, "turns", agent, "");
    if (talk.contextId) history.pushState(null, "", address(agent, skill));
    dispatchEvent(new HashChangeEvent("hashchange"));
  }

  useSkill(skill);
  keepCurrent(talk, signal);
  const picker = agentPicker(agent, listed);
  if (browsing) queueMicrotask(() => picker.focus());
  else if (matchMedia("(pointer: fine)").matches) queueMicrotask(box.focus); // No keyboard pops up.
  browsing = false;
  const options = [["", "Any skill"], ...skills.map((each) => [each.id, each.name])];
  const controls = [
    picker,
    skills.length > 1 && select("Skill", options, skill, useSkill),
    button("Earlier", "", () => showEarlier(agent, (context) => address(agent, skill, context))),
    button("New conversation", "", restart),
  ];
  const cut = talk.isCut && h("p.muted.small.cut", "Only the latest tasks are shown.");
  const page = h(".chat", heading("Try", "", ...controls), cut, log, opening, box.element);
  page.addEventListener("click", ignoreSecondClick, { capture: true });
  return page;
}

const address = (agent, skill, context) =>
  to.try({ agent, skill, router: agent ? "" : "1", context });

/** The page moves after a click, so the second of a double click lands on something unseen. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("a, button")) return;
  event.preventDefault();
  event.stopPropagation();
}

function keepCurrent(talk, signal) {
  const look = () => document.hidden || talk.refresh();
  const timer = setInterval(look, LOOK_AGAIN);
  signal.addEventListener("abort", () => clearInterval(timer));
  document.addEventListener("visibilitychange", look, { signal });
  addEventListener("focus", look, { signal });
  look();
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
function transcript(talk, box, onchange, signal) {
  const views = new Map();
  const changed = new Set(talk.turns);
  const list = h("ol.turns");
  const spoken = h("p.unseen", { role: "status" });
  let [frame, asked, seenAt] = [0, undefined, 0];

  /** Taps and keys repeat too, and nothing marks those as a double click. */
  function protectNewQuestion() {
    const id = talk.question?.messageId;
    if (id && id !== asked) {
      if (asked) seenAt = performance.now() + TIME_TO_SEE;
      asked = id;
    }
    const left = seenAt - performance.now();
    for (const each of left > 0 ? list.querySelectorAll(".question > .row > button") : []) {
      each.disabled = true;
      setTimeout(() => (each.disabled = false), left);
    }
  }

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
      if (changed.has(turn)) refill(views.get(turn), showTurn(turn, talk, box.say));
    }
    changed.clear();
    protectNewQuestion();
    box.update();
    const { task, busy } = talk.last ?? {};
    fill(spoken, task && !busy && stateName(standingOf(task)));
    if (follows && talk.last) scrollTo(0, page.scrollHeight);
  }

  talk.onchange = (turn) => {
    if (signal.aborted) return;
    if (turn) onchange();
    if (!views.has(turn)) changed.add(talk.turns.at(-2)); // Its buttons are spent.
    changed.add(turn);
    frame ||= requestAnimationFrame(draw);
  };
  frame = requestAnimationFrame(draw);
  return [spoken, list];
}
