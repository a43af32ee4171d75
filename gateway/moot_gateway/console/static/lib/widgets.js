import { fill, h } from "./dom.js";
import { ago, capital } from "./format.js";
import { icon } from "./icons.js";
import { markFocus } from "./refill.js";

const TONES = new Map(
  Object.entries({
    good: ["healthy", "completed"],
    busy: ["submitted", "working"],
    warn: ["degraded", "input-required", "auth-required", "held"],
    bad: ["failing", "down", "failed", "rejected"],
  }).flatMap(([tone, states]) => states.map((state) => [state, tone])),
);

export const toneOf = (state) => TONES.get(state) ?? "quiet";
export const stateName = (state) => capital(state.replaceAll("-", " "));

/** For an agent's health and a task's state alike. */
export function status(state) {
  return h(`span.status.${toneOf(state)}`, stateName(state));
}

export function avatar(name) {
  const hue = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 360, 7);
  return h("span.avatar", { vars: { hue }, "aria-hidden": true }, [...name][0]?.toUpperCase());
}

export function when(value) {
  const date = new Date(value);
  if (Number.isNaN(+date)) return "";
  return h("time.ago", { datetime: date.toISOString(), title: date.toLocaleString() }, ago(date));
}

setInterval(() => {
  for (const each of document.querySelectorAll("time.ago"))
    fill(each, ago(new Date(each.dateTime)));
}, 20_000);

export function heading(title, about, ...actions) {
  const words = h("", h("h1", title), about && h("p.muted", about));
  return h("header.heading", words, actions.length > 0 && h(".row", actions));
}

export function empty(symbol, title, ...advice) {
  return h(".empty", icon(symbol), h("h2", title), h("p", advice));
}

export function notice(tone, ...content) {
  const role = tone === "bad" ? "alert" : null;
  return h(`.notice.${tone}`, { role }, icon("warning"), h(".grow", content));
}

export function button(label, symbol, onclick, kind = "") {
  return h(`button.button.${kind}`, { type: "button", onclick }, symbol && icon(symbol), label);
}

/** With no `onclick` it is disabled; only in name if it replaces the one that has the focus. */
export function iconButton(label, symbol, onclick) {
  const attributes = { type: "button", "aria-label": label, title: label, "data-key": label };
  const off = document.activeElement?.dataset.key === label ? "aria-disabled" : "disabled";
  const action = onclick ? { onclick } : { [off]: true };
  return h("button.button.plain.square", { ...attributes, ...action }, icon(symbol));
}

export function linkButton(label, symbol, href, kind = "") {
  return h(`a.button.${kind}`, { href }, symbol && icon(symbol), label);
}

/** `options` are [value, text] pairs. */
export function select(label, options, value, onchange) {
  const items = options.map(([key, text]) =>
    h("option", { value: key, selected: key === value }, text),
  );
  return h("select", { "aria-label": label, onchange: (e) => onchange(e.target.value) }, items);
}

/** Calls `onchange` at each pause in typing. */
export function searchBox(label, value, onchange, signal) {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => signal.aborted || onchange(target.value.trim()), 120);
  };
  const attributes = { type: "search", placeholder: label, "aria-label": label, maxlength: 500 };
  return h("label.search", icon("search"), h("input", { ...attributes, value, oninput }));
}

/** `columns` are headings, each with classes after a dot that its cells also get. */
export function table(columns, rows) {
  const parts = columns.map((column) => column.split("."));
  const kind = (n) => parts[n].slice(1).join(".");
  const head = parts.map(([text], n) => h(`th.${kind(n)}`, { scope: "col" }, text));
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell, n) => h(`td.${kind(n)}`, cell)),
    ),
  );
  return h(".panel.scroll", h("table.list", h("thead", h("tr", head)), h("tbody", body)));
}

export function pager(summary, previous, next) {
  const buttons = [
    iconButton("Previous page", "left", previous),
    iconButton("Next page", "right", next),
  ];
  return h(
    ".pager",
    h("span.muted.grow", { role: "status" }, summary),
    (previous || next) && buttons,
  );
}

/** Pairs with an empty value are left out. */
export function facts(pairs) {
  const shown = pairs.filter(([, value]) => value);
  return h(
    "dl.facts",
    shown.map(([name, value]) => h("", h("dt", name), h("dd", value))),
  );
}

export function meter(score) {
  const share = Math.min(Math.max(score, 0), 1);
  return h("span.meter", h("span.track", { vars: { share } }), score.toFixed(2));
}

/** `panels` maps each tab's name to a function that makes its content. */
export function tabs(panels, chosen, onchange = () => {}) {
  const names = Object.keys(panels);
  const body = h(".tab-panel", { role: "tabpanel" });
  const show = (name) => {
    buttons.forEach((each, n) => {
      each.setAttribute("aria-selected", names[n] === name);
      each.tabIndex = names[n] === name ? 0 : -1;
    });
    body.setAttribute("aria-label", name);
    fill(body, panels[name]());
    onchange(name);
  };
  const buttons = names.map((name) =>
    h("button", { type: "button", role: "tab", onclick: () => show(name) }, name),
  );
  show(names.includes(chosen) ? chosen : names[0]);
  const onkeydown = arrowKeys("ArrowLeft", "ArrowRight");
  return [h(".tabs", { role: "tablist", onkeydown }, buttons), body];
}

/** A key handler for a group of buttons that is one stop for the Tab key. */
export function arrowKeys(back, forth) {
  return (event) => {
    const items = [...event.currentTarget.querySelectorAll("button")];
    const at = items.indexOf(document.activeElement);
    const wanted = { [back]: at - 1, [forth]: at + 1, Home: 0, End: items.length - 1 }[event.key];
    if (wanted === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    items[wanted]?.focus();
    items[wanted]?.click();
  };
}

/** A block of text with a button that copies it. */
export function code(text) {
  const block = h("pre", { tabindex: 0 }, h("code", text));
  const copy = iconButton("Copy", "copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      getSelection().selectAllChildren(block); // Plain HTTP has no clipboard API.
      if (!document.execCommand("copy")) return;
    }
    fill(copy, icon("check"));
    setTimeout(() => fill(copy, icon("copy")), 1500);
  });
  return h(".code", block, copy);
}

export function dialog(title, ...content) {
  const close = iconButton("Close", "close", () => box.close());
  const refocus = markFocus(document.body); // What opened it may be drawn anew meanwhile.
  const onclose = () => {
    box.remove();
    if (document.activeElement === document.body) refocus?.();
  };
  const attributes = { "aria-label": title, onclose };
  const box = h("dialog", attributes, h(".row", h("h2.grow", title), close), content);
  document.body.append(box);
  box.showModal();
  return box;
}

/** Within `element`, a button takes neither the second click of a double click nor a held key. */
export function ignoreRepeats(element) {
  const ignore = (event) => {
    const isRepeat = event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
    if (!isRepeat || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  for (const type of ["click", "keydown"]) element.addEventListener(type, ignore, true);
  return element;
}
