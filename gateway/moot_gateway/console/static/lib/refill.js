// Drawing again without taking the reader's place from them.

import { fill } from "./dom.js";

/** Like `fill`, but focus, selection and scrolling pass to the elements that take their place. */
export function refill(element, ...children) {
  const marks = [markScrolling(element), markFocus(element), markSelection(element)];
  fill(element, children);
  for (const restore of marks) restore?.();
}

function markScrolling(element) {
  const boxes = () => [...element.querySelectorAll(".scroll, pre")];
  const places = boxes().map((each) => [each.scrollLeft, each.scrollTop]);
  if (!places.flat().some(Boolean)) return;
  return () => boxes().forEach((each, n) => each.scrollTo(...(places[n] ?? [0, 0])));
}

/** Gives a function that focuses the same control again, counting among those that look alike. */
export function markFocus(element) {
  const active = document.activeElement;
  if (!element.contains(active)) return;
  const alike = () =>
    [...element.querySelectorAll(active.localName)].filter(
      (each) => identity(each) === identity(active),
    );
  const at = alike().indexOf(active);
  return () => {
    const again = active.isConnected ? active : (alike()[at] ?? alike().at(-1));
    again?.focus({ preventScroll: true });
  };
}

function identity(element) {
  if (element.localName === "pre") return ""; // Its text may still be growing.
  return element.dataset.key ?? element.getAttribute("href") ?? element.textContent;
}

/** A selection is kept only if the same text is found in the same place. */
function markSelection(element) {
  const selection = getSelection();
  const range = selection.isCollapsed ? null : selection.getRangeAt(0);
  if (!element.contains(range?.commonAncestorContainer ?? null)) return;
  const wayTo = (node) =>
    node === element
      ? []
      : [...wayTo(node.parentNode), [...node.parentNode.childNodes].indexOf(node)];
  const follow = (way) => way.reduce((node, n) => node?.childNodes[n], element);
  const [from, to] = [wayTo(range.startContainer), wayTo(range.endContainer)];
  const { startOffset, endOffset } = range;
  const text = range.toString();
  return () => {
    const again = new Range();
    try {
      again.setStart(follow(from), startOffset);
      again.setEnd(follow(to), endOffset);
    } catch {
      return; // That place is gone.
    }
    if (again.toString() !== text) return;
    selection.removeAllRanges();
    selection.addRange(again);
  };
}
