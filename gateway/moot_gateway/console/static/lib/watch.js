import { fill, h } from "./dom.js";
import { refill } from "./refill.js";
import { button, empty, notice } from "./widgets.js";

const RETRY = 2000; // ms, for what is otherwise loaded only once

/**
 * An element that shows what `load` gives, drawn by `draw`, and loads it again every `period` ms
 * while the tab is in view and `until` is false of it. It draws only when the data has changed.
 * `reload()` is for when what is asked for has changed. What has gone, or has been closed to the
 * caller, is taken off the page, and `ongone` is called.
 */
export function watch({ load, draw, signal, period = 0, until = () => false, ongone }) {
  const trouble = h("");
  const body = h(".stack", loading());
  const element = h(".watch", trouble, body);
  let drawn, failure, timer, current;

  async function update(asked) {
    clearTimeout(timer);
    current?.abort();
    if (signal.aborted) return;
    if (document.hidden && !asked) return later(period || RETRY);
    const attempt = (current = new AbortController());
    const wanted = AbortSignal.any([signal, attempt.signal]);
    element.setAttribute("aria-busy", asked);
    try {
      const data = await load(wanted);
      if (wanted.aborted) return;
      if (!asked && body.matches(":active")) return later(); // A click or a drag is under way.
      const text = JSON.stringify(data);
      if (asked || text !== drawn) refill(body, draw(data));
      [drawn, failure] = [text, undefined];
      fill(trouble);
      if (!until(data)) later();
    } catch (error) {
      if (wanted.aborted) return;
      fail(error, asked);
      // A 403 is not tried again, since each one is an entry in the audit trail.
      if (error.passing || error.status >= 500) later(period || RETRY);
      else if (error.status === 404) later();
    }
    element.setAttribute("aria-busy", false);
  }

  function later(wait = period) {
    if (wait) timer = setTimeout(update, wait, false);
  }

  function fail(error, asked) {
    if (error.status === undefined) console.error(error);
    const isGone = [403, 404].includes(error.status);
    if (isGone) ongone?.();
    if (drawn !== undefined && !asked && !isGone) {
      const said = `${error.message}. This is how things last stood.`;
      if (trouble.textContent !== said) fill(trouble, notice("warn", said));
      return;
    }
    if (failure === (failure = error.message) && !asked) return;
    drawn = undefined;
    const title =
      { 403: "Not allowed", 404: "Not found" }[error.status] ?? "This could not be loaded";
    const again = button("Try again", "", () => update(true));
    fill(trouble);
    refill(body, h("", { role: "alert" }, empty("warning", title, error.message, h("br"), again)));
  }

  update(true);
  return Object.assign(element, { reload: () => update(true) });
}

export function loading() {
  return h(".loading", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
}
