// Steps through a task's events, showing the task as it stood after each.

import { fill, h } from "../lib/dom.js";
import { clip, count, duration, number } from "../lib/format.js";
import { visible } from "../lib/json.js";
import { isSettled, stateLabel, stateOf } from "../lib/lifecycle.js";
import { showArtifact, showJson, showParts, textOf } from "../lib/parts.js";
import { iconButton, stateName, status, toneOf } from "../lib/widgets.js";

const LISTED = 200; // A long stream has thousands of events; these many are listed at a time.

/** What was said, then what was made. */
export function showTask(task, agent) {
  if (!task) return h("p.muted", "Nothing is stored yet.");
  const said = task.history.map((message) => {
    const asked = message.role === "ROLE_USER";
    return h(
      ".said",
      h("span.muted.small.clip", asked ? "Caller" : agent),
      h(".stack.tight", showParts(message.parts, { plain: asked })),
    );
  });
  const note = !isSettled(task) && textOf(task.status.message?.parts);
  return [
    said,
    task.artifacts.map((each) => showArtifact(each, { downloads: true })),
    note && h("p.muted", note),
  ];
}

/** `place.at` is the chosen event, and outlives the element. Unset, it follows the last one. */
export function stepper(log, place) {
  const { events } = log;
  const last = events.length - 1;
  const origin = Date.parse(events[0]?.task?.status.timestamp);
  const [list, view, position] = [
    h("ol.events", { "aria-label": "Events" }),
    h(".stack.tight"),
    h("span.muted.small"),
  ];
  const slider = h("input.grow", {
    type: "range",
    min: 0,
    max: last,
    "aria-label": "Event",
    "data-key": "event",
    oninput: () => go(+slider.value),
  });
  let [at, from] = [0, -1];

  function go(wanted) {
    place.at = Math.min(Math.max(wanted, 0), last);
    show(place.at);
  }

  function show(index) {
    slider.value = at = index;
    fill(position, `${number(at + 1)} of ${count(events.length, "event")}`);
    if (from !== (from = at - (at % LISTED))) {
      const entries = events.slice(from, from + LISTED);
      fill(
        list,
        entries.map((event, n) => entry(event, from + n, origin, go)),
      );
    }
    [...list.children].forEach((each, n) => each.setAttribute("aria-current", from + n === at));
    requestAnimationFrame(() => reveal(list, list.children[at - from]));
    const task = log.taskAt(at + 1);
    const ontoggle = ({ target }) => (place.json = target.open);
    const json = h(
      "details",
      { open: place.json, ontoggle },
      h("summary", "This event as JSON"),
      showJson(events[at]),
    );
    fill(
      view,
      h(".row", h("span.muted", "The task after this event"), task && status(stateOf(task))),
      showTask(task, log.agent),
      json,
    );
  }

  if (last < 0) return h("p.muted", "Nothing is stored yet.");
  show(place.at ?? last);
  const buttons = [
    iconButton("Previous event", "left", () => go(at - 1)),
    iconButton("Next event", "right", () => go(at + 1)),
  ];
  return h(".stepper", h(".stack.tight", h(".row.nowrap", buttons, slider, position), list), view);
}

function reveal(list, item) {
  const [top, bottom] = [item.offsetTop, item.offsetTop + item.offsetHeight - list.clientHeight];
  list.scrollTop = Math.min(Math.max(list.scrollTop, bottom), top);
}

function entry(event, index, origin, go) {
  const [title, parts, tone] = describe(event);
  const name = parts?.[0]?.filename || event.artifactUpdate?.artifact.name || "";
  const elapsed = Date.parse(event.statusUpdate?.status.timestamp) - origin;
  const words = textOf(parts) || visible(name) || (parts?.length ? "data" : "");
  return h(
    `li.${tone}`,
    { onclick: () => go(index) }, // The slider and its buttons are the keyboard's way.
    h("span.dot"),
    h("strong", title),
    h("span.muted.clip.grow", clip(words, 120)),
    elapsed >= 1 && h("span.muted.small", `+${duration(elapsed)}`),
  );
}

function describe({ task, message, statusUpdate, artifactUpdate }) {
  if (task) return ["Opened", task.history?.[0]?.parts, "quiet"];
  if (message) return ["Message", message.parts, "quiet"];
  if (artifactUpdate)
    return [artifactUpdate.append ? "Chunk" : "Artifact", artifactUpdate.artifact.parts, "quiet"];
  const state = stateLabel(statusUpdate.status.state);
  return [stateName(state), statusUpdate.status.message?.parts, toneOf(state)];
}
