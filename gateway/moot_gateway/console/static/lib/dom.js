// The only way that the console makes elements. A string child is always a text node.

const SVG = "http://www.w3.org/2000/svg";

/** `h("a.button.small", {href}, "text", child)`. The attributes may be left out. */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElement(tag || "div"), classes, rest);
}

export function svg(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElementNS(SVG, tag), classes, rest);
}

/** Replace an element's children. Lists are flattened, and false, null and "" are left out. */
export function fill(element, ...children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) all.append(child instanceof Node ? child : String(child));
  }
  element.replaceChildren(all);
  return element;
}

function build(element, classes, rest) {
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "vars") {
      for (const [key, each] of Object.entries(value)) element.style.setProperty(`--${key}`, each);
    } else if (name.startsWith("on")) {
      if (value) element.addEventListener(name.slice(2), value);
    } else if (value != null && (value !== false || name.startsWith("aria-"))) {
      element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
    }
  }
  return fill(element, rest);
}

/** A link out of the console. An address that is not plainly the web's or mail's stays text. */
export function outLink(address, ...children) {
  const url = /^(https?:\/\/|mailto:)/i.test(address) && URL.canParse(address) && new URL(address);
  if (!url) return h("span", { title: address }, children);
  return h("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }, children);
}
