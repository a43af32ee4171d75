import { fill, h } from "./dom.js";
import { loading } from "./watch.js";
import { button, dialog, ignoreRepeats, notice } from "./widgets.js";

/**
 * A dialog that asks before an act. `prepare(signal)` gives its `content` and, if there is anything
 * to do, the `label` of its button and `perform(progress)`. That runs at most once. The dialog shows
 * what it gives, or closes if it gives nothing. The signal aborts when the dialog closes.
 */
export async function confirmation(title, prepare) {
  if (document.querySelector("dialog[open]")) return;
  const body = h(".stack.tight", loading());
  const box = ignoreRepeats(dialog(title, body));
  const closing = new AbortController();
  box.addEventListener("close", () => closing.abort());

  // The focus goes to the harmless button, so that a second Enter confirms nothing.
  function show(content, confirm) {
    const back = button(confirm ? "Go back" : "Done", "", () => box.close());
    fill(body, content, h(".row.choices", back, confirm));
    back.focus();
  }

  async function confirm(perform) {
    const progress = h("p.muted", { role: "status", tabindex: -1 }, "Working…");
    body.lastChild.replaceWith(progress);
    progress.focus();
    const outcome = await perform(progress).catch((error) => notice("bad", error.message));
    if (outcome) show(h(".stack.tight", { role: "status" }, outcome));
    else box.close();
  }

  try {
    const { label, content, perform } = await prepare(closing.signal);
    show(content, perform && button(label, "", () => confirm(perform), "primary"));
  } catch (error) {
    show(notice("bad", error.message));
  }
}
