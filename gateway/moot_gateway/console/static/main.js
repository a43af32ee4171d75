import { agentPage } from "./agents/detail.js";
import { agentsPage } from "./agents/list.js";
import { auditPage } from "./audit.js";
import { get } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { currentRoute, to } from "./lib/routes.js";
import { session } from "./lib/session.js";
import { empty } from "./lib/widgets.js";
import { mapPage } from "./map/page.js";
import { shell } from "./shell.js";
import { linkCode, signIn, signInForm } from "./sign_in.js";
import { taskPage } from "./tasks/detail.js";
import { tasksPage } from "./tasks/list.js";
import { tryPage } from "./try/page.js";

// Each section's page, and the page of one of its items. A page is given the route and a signal
// that aborts when it is left.
const PAGES = new Map([
  ["agents", [agentsPage, agentPage]],
  ["map", [mapPage]],
  ["try", [tryPage]],
  ["tasks", [tasksPage, taskPage]],
  ["audit", [auditPage]],
]);

let frame, leaving;

function show() {
  leaving?.abort();
  document.querySelector("dialog")?.close();
  leaving = new AbortController();
  const route = currentRoute();
  const page = PAGES.get(route.section)?.[route.id ? 1 : 0] ?? missingPage;
  frame.show(route, page({ ...route, signal: leaving.signal }));
}

function missingPage() {
  return empty("search", "No such page", h("a", { href: to.agents() }, "See the agents"));
}

addEventListener("hashchange", () => {
  if (linkCode()) location.reload();
  else if (frame) show();
});

// A 401 may be an agent's own, passed on. Only the gateway's word ends the session.
let checking = false;
addEventListener("refused", async () => {
  if (checking || !frame) return;
  checking = true;
  const error = await get("console/api/me").then(
    () => null,
    (refusal) => refusal,
  );
  if (error?.status === 401) {
    leaving.abort();
    frame = null;
    session.use("");
    await signInForm(error.message);
    location.reload();
  }
  checking = false;
});

await signIn();
frame = shell();
fill(document.body, frame.elements);
show();
