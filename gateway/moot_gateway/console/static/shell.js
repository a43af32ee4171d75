// What stays around every page.

import { badge } from "./inbox/count.js";
import { fill, h } from "./lib/dom.js";
import { capital } from "./lib/format.js";
import { icon } from "./lib/icons.js";
import { to } from "./lib/routes.js";
import { session, stored } from "./lib/session.js";
import { iconButton } from "./lib/widgets.js";

const root = document.documentElement;
root.dataset.theme = stored("localStorage", "moot-theme");

/** Switching back to the system's theme follows the system again. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = stored("localStorage", "moot-theme", next === system ? "" : next);
}

export function brand() {
  const mark = h("img", { src: new URL("icon.svg", import.meta.url), alt: "" });
  return h(".brand", mark, h("span", "Moot"));
}

export function shell() {
  const { me } = session;
  const sections = ["agents", "map", "try", "inbox", "tasks", "memory", "usage", "grants"];
  if (me.everyone) sections.push("corrections");
  if (me.operator) sections.push("audit");
  const links = sections.map((name) =>
    h("a", { href: to[name]() }, icon(name), capital(name), name === "inbox" && badge),
  );
  const main = h("main", { tabindex: -1 });
  const skip = h("button.button.skip", { onclick: () => main.focus() }, "Skip to the page");
  const role = me.everyone ? "Full access" : me.closed ? "Own tasks only" : "Open gateway";
  const account = h(
    ".account",
    h(".who.grow", h(".clip", { title: me.name }, me.name), h(".role.muted.clip", role)),
    iconButton("Switch theme", "theme", switchTheme),
    session.token && iconButton("Sign out", "leave", () => session.signOut()),
  );
  const side = h("header.side", brand(), h("nav", { "aria-label": "Pages" }, links), account);

  addEventListener("keydown", (event) => {
    const search = main.querySelector("input[type=search]");
    if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
      event.preventDefault();
      search.select();
    }
  });

  function show({ section, id }, content) {
    links.forEach((link, n) =>
      link.setAttribute("aria-current", sections[n] === section && "page"),
    );
    document.title = [id, sections.includes(section) && capital(section), "Moot"]
      .filter(Boolean)
      .join(" · ");
    fill(main, content);
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  }

  return { elements: [skip, side, main], show };
}
