// Telling the router where a request should have gone, and the list of what it has been told.

import { get, path, post, remove } from "./lib/api.js";
import { confirmation } from "./lib/confirmation.js";
import { fill, h } from "./lib/dom.js";
import { clip } from "./lib/format.js";
import { to } from "./lib/routes.js";
import { session } from "./lib/session.js";
import { watch } from "./lib/watch.js";
import { button, empty, heading, table, when } from "./lib/widgets.js";

const PATH = "admin/corrections";
const MOST_AGENTS = 10_000;

const target = ({ agent, skill }) => (agent ? `${agent} (${skill})` : "no agent");
const option = (value, text) => h("option", { value }, text);

/** `request` has either a `task` and its `taskAgent`, or a `text`. Only operators get a button. */
export const correctionButton = (request, kind) =>
  session.me.everyone && button("Wrong route", "", () => correct(request), kind);

function correct(request) {
  confirmation("Where should this request have gone?", async () => {
    const { agents } = await post("registry/find", { limit: MOST_AGENTS });
    const skill = h("select", { disabled: true });
    const agent = h(
      "select",
      { onchange: offerSkills },
      option("", "No agent fits"),
      agents.map(({ name }) => option(name, name)),
    );

    function offerSkills() {
      const skills = agents.find(({ name }) => name === agent.value)?.card.skills ?? [];
      skill.disabled = !skills.length;
      fill(
        skill,
        skills.length > 1 && option("", "The one that fits best"),
        skills.map(({ id }) => option(id, id)),
      );
    }

    async function perform() {
      const right = agent.value ? { agent: agent.value, skill: skill.value } : { none: true };
      const made = await post(PATH, { ...request, ...right });
      return [
        h("p", `Requests like “${clip(made.text, 120)}” go to ${target(made)}.`),
        h("p", h("a", { href: to.corrections() }, "See all corrections")),
      ];
    }

    const content = [
      h("p", "The router will send requests like it there. No card changes, and nothing is rerun."),
      h("label.field", h("span", "Agent"), agent),
      h("label.field", h("span", "Skill"), skill),
    ];
    return { label: "Correct the router", content, perform };
  });
}

export function correctionsPage({ signal }) {
  function removeOne({ id, text }) {
    confirmation("Remove this correction?", async () => ({
      label: "Remove it",
      content: h("p", `The router will forget what it learned from “${clip(text, 120)}”.`),
      perform: () => remove(path`admin/corrections/${id}`).then(() => void view.reload()),
    }));
  }

  const row = (each) => [
    h("span", { title: each.text }, clip(each.text, 200)),
    [target(each), !each.applies && h("span.muted", ", which has left the mesh")],
    when(each.created),
    button("Remove", "", () => removeOne(each), "plain.small"),
  ];
  const view = watch({
    load: (signal) => get(PATH, {}, signal),
    draw: (found) =>
      found.length
        ? table(["Request", "Goes to", "Made", "Action"], found.map(row))
        : empty("corrections", "No corrections", "Choose “Wrong route” on a task, or in Try."),
    period: 5000,
    signal,
  });
  return [heading("Corrections", "What operators have taught the router."), view];
}
